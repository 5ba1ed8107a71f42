# Part of `benchmark`. Each task has three grids: the small agent alone, the large one alone, and both.
# Settings that differ from env=gym's defaults are explicit, so that edits to conf/task/ do not change the study.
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
- {<<: *cartpole, roster: a64, roster.names: [[large]]}
- {<<: *cartpole, roster: a64_a4, roster.names: [[large, small]]}

- &acrobot
  <<: *cartpole
  env.id: Acrobot-v1
  learner.n_step: 3
  train.max_steps: 60000
  eval.every_steps: 1200
- {<<: *acrobot, roster: a64, roster.names: [[large]]}
- {<<: *acrobot, roster: a64_a4, roster.names: [[large, small]]}

- &mountain_car
  <<: *cartpole
  env.id: MountainCar-v0
  env.rescale: true
  roster: a16
  learner.n_step: 4
- {<<: *mountain_car, roster: a64, roster.names: [[large]]}
- {<<: *mountain_car, roster: a64_a16, roster.names: [[large, small]]}

- &lunar_lander
  <<: *cartpole
  env.id: LunarLander-v3
  roster: a16
  learner.n_step: 3
  train.max_steps: 200000
  eval.every_steps: 4000
- {<<: *lunar_lander, roster: a64, roster.names: [[large]]}
- {<<: *lunar_lander, roster: a64_a16, roster.names: [[large, small]]}
