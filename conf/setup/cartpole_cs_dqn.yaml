# @package _global_
env: {pole_limit: 12, max_steps: 210, success_from: null, cap_is_terminal: false}
learner:
  lr: 1.0e-3
  gamma: 0.95
  batch_size: 24
  # DQN has no target network here, and Double DQN needs one.
  target: ${grouplearn.match:${learner.double},true,episodes,none}
replay: {capacity: 2500, warmup: 25, beta_steps: 5000}
train: {episodes: 500}
eval: {measure: length}
solved: {kind: mean_return, window: 5, threshold: 195, inclusive: false}
setup: {init: glorot, rank_by: length, opposites: [[0, 1]], otherwise: repeat}
