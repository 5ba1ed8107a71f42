# DQN and Double DQN against their class-specific ensembles, and one DQN with an ensemble's parameter count.
- protocol: cs_dqn
  env: cartpole
  roster: a24
  sharing: [shared, class_specific]
  learner.double: [false, true]
- protocol: cs_dqn
  env: cartpole
  roster: a35
  sharing: shared
  learner.double: false
