# Part of `benchmark`. The large agent is the network of MinAtar's authors, with cheaper settings than theirs.
- &breakout
  env: minatar
  env.game: breakout
  env.all_actions: false
  roster.widths: [[16]]
  roster.channels: [[[4]]]
  roster.names: [[small]]
  learner.optimizer: adam
  learner.lr: 1.0e-3
  learner.eps: 1.0e-8
  learner.double: true
  learner.n_step: 3
  learner.update_every: 4
  epsilon.steps: 50000
  epsilon.floor: 0.05
  train.max_steps: 300000
  eval.every_steps: 3000
  eval.episodes: 50
  seed: range(5)
- {<<: *breakout, roster.widths: [[128]], roster.channels: [[[16]]], roster.names: [[large]]}
- {<<: *breakout, roster.widths: [[128, 16]], roster.channels: [[[16], [4]]], roster.names: [[large, small]]}

- &space_invaders
  <<: *breakout
  env.game: space_invaders
  roster.widths: [[8]]
  roster.channels: [[[2]]]
- {<<: *space_invaders, roster.widths: [[128]], roster.channels: [[[16]]], roster.names: [[large]]}
- {<<: *space_invaders, roster.widths: [[128, 8]], roster.channels: [[[16], [2]]], roster.names: [[large, small]]}
