# Part of `diagnosis`: the small agent of `benchmark`, alone and beside the large one, with diagnostics.
- &cartpole
  env: gym
  env.id: CartPole-v1
  roster: a4
  roster.names: [[small]]
  learner.lr: 1.0e-3
  learner.loss: squared
  learner.update_every: 2
  learner.n_step: 5
  train.max_steps: 100000
  eval.every_steps: 2000
  eval.episodes: 20
  diagnostics: true
  diagnostics_every_steps: 2000
  seed: range(200,204)
- {<<: *cartpole, roster: a64_a4, roster.names: [[large, small]], sharing: shared}

- &acrobot
  <<: *cartpole
  env.id: Acrobot-v1
  learner.n_step: 3
  train.max_steps: 60000
  eval.every_steps: 1200
- {<<: *acrobot, roster: a64_a4, roster.names: [[large, small]], sharing: shared}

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
  diagnostics: true
  diagnostics_every_steps: 6000
  seed: range(200,204)
- {<<: *breakout, roster.widths: [[128, 16]], roster.channels: [[[16], [4]]], roster.names: [[large, small]], sharing: shared}

- &space_invaders
  <<: *breakout
  env.game: space_invaders
  roster.widths: [[8]]
  roster.channels: [[[2]]]
- {<<: *space_invaders, roster.widths: [[128, 8]], roster.channels: [[[16], [2]]], roster.names: [[large, small]], sharing: shared}

- &pendulum
  env: gym
  env.id: Pendulum-v1
  roster: a8
  roster.names: [[small]]
  train.max_steps: 30000
  eval.every_steps: 600
  eval.episodes: 20
  diagnostics: true
  diagnostics_every_steps: 600
  seed: range(200,204)
- {<<: *pendulum, roster: a64_a8, roster.names: [[large, small]], sharing: shared}

- &half_cheetah
  <<: *pendulum
  env.id: HalfCheetah-v5
  roster: a4
  train.max_steps: 100000
  eval.every_steps: 2000
  eval.episodes: 10
  diagnostics_every_steps: 2000
- {<<: *half_cheetah, roster: a64_a4, roster.names: [[large, small]], sharing: shared}
