kind: harmonic
alpha: 1.0
scale: 0.9
floor: 0.001
