# @package _global_
learner:
  optimizer: rmsprop
  lr: 5.0e-4
  alpha: 0.99
  gamma: 0.99
  batch_size: 64
  update_every: 4
  target: polyak
  tau: 1.0e-3
replay: {capacity: 100000, warmup: 64, beta_steps: 400000}
train: {episodes: 2000}
solved: {kind: mean_return, window: 100, threshold: 200, inclusive: true}
setup: {init: torch, opposites: [[0, 2], [1, 3]]}
