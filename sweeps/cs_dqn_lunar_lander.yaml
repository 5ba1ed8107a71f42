# DQN against CS-DQN, and one DQN with the voting ensemble's parameter count.
- env: lunar_lander
  roster: a64
  sharing: [shared, class_specific]
- env: lunar_lander
  roster: a133
  sharing: shared
