kind: round_robin
