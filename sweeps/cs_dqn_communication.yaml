# Do a mixer or messages make CS-DQN converge sooner than DQN? docs/results/multi-agent.md has the design.
# Each task has DQN and CS-DQN, then CS-DQN with each mixer, and then CS-DQN with messages.
- &cartpole
  protocol: cs_dqn
  env: cartpole
  roster: a24
  sharing: [shared, class_specific]
  seed: range(10)
- {<<: *cartpole, sharing: class_specific, mixer: [vdn, qmix]}
- {<<: *cartpole, sharing: class_specific, communication: mean}

- &maze
  env: maze
  env.layout: 7x7
  roster: cells
  sharing: [shared, class_specific]
  train.episodes: 200
  seed: range(5)
- {<<: *maze, sharing: class_specific, mixer: [vdn, qmix]}
- {<<: *maze, sharing: class_specific, communication: mean}

# Many actions: Pendulum with 11 torques.
- &pendulum
  env: gym
  env.id: Pendulum-v1
  env.wrappers: [[{_target_: gymnasium.wrappers.DiscretizeAction, bins: 11}]]
  roster: a32
  sharing: [shared, class_specific]
  learner.lr: 1.0e-3
  learner.batch_size: 32
  epsilon.steps: 5000
  solved: {kind: mean_return, window: 5, threshold: -400}
  train.episodes: 100
  train.max_steps: null
  seed: range(5)
- {<<: *pendulum, sharing: class_specific, mixer: [vdn, qmix]}
- {<<: *pendulum, sharing: class_specific, communication: mean}
