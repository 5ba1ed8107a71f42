kind: linear
start: 1.0
floor: 0.1
steps: 100000
