# Part of `benchmark`, under SAC. Each task has three grids: the small agent alone, the large one alone, and both.
- &pendulum
  env: gym
  env.id: Pendulum-v1
  roster: a8
  roster.names: [[small]]
  train.max_steps: 30000
  eval.every_steps: 600
  eval.episodes: 20
- {<<: *pendulum, roster: a64, roster.names: [[large]]}
- {<<: *pendulum, roster: a64_a8, roster.names: [[large, small]]}

- &half_cheetah
  <<: *pendulum
  env.id: HalfCheetah-v5
  roster: a4
  train.max_steps: 100000
  eval.every_steps: 2000
  eval.episodes: 10
- {<<: *half_cheetah, roster: a64, roster.names: [[large]]}
- {<<: *half_cheetah, roster: a64_a4, roster.names: [[large, small]]}
