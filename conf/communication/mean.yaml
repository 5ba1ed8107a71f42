kind: mean
size: 16
