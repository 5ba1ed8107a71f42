kind: linear
start: 1.0
floor: 0.01
steps: 250000
