kind: exponential
per: episode
start: 1.0
decay: 0.995
floor: 0.01
