kind: linear
start: 1.0
floor: 0.05
steps: 20000
