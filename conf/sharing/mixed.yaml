kind: mixed
own: 0.75
