# @package _global_
learner:
  lr: 1.0e-3
  gamma: 0.95
  batch_size: 16
  updates_per_step: 16
  # DQN has no target network here, and Double DQN needs one.
  target: ${grouplearn.match:${learner.double},true,episodes,none}
replay:
  capacity: ${grouplearn.maze_cells:${env.layout},8}
  warmup: 1
  beta_steps: 5000
train: {episodes: 1000}
solved:
  kind: wins_everywhere
  window: ${setup.win_window}
setup:
  activation: prelu
  init: glorot
  explore: team
  opposites: [[0, 2], [1, 3]]
  win_window: ${grouplearn.maze_cells:${env.layout},0.5}
