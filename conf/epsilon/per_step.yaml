kind: exponential
per: step
start: 1.0
decay: 0.99999975
floor: 0.1
