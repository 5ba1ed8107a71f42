kind: dqn
