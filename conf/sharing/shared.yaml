kind: shared
