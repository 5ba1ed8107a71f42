kind: vdn
