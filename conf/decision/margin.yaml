kind: margin
