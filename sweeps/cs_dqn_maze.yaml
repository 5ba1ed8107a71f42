# DQN against CS-DQN on both layouts, and one DQN with each voting ensemble's parameter count.
- env: maze
  env.layout: [7x7, 8x8]
  roster: cells
  sharing: [shared, class_specific]
- env: maze
  env.layout: 7x7
  roster: a117
  sharing: shared
- env: maze
  env.layout: 8x8
  roster: a153
  sharing: shared
