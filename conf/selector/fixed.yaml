kind: fixed
agent: 0
