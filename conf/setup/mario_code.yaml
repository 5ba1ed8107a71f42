# @package _global_
learner:
  lr: 2.5e-4
  gamma: 0.9
  batch_size: 32
  double: true
  loss: huber
  update_every: 3
  target: steps
  target_every: 10000
replay: {capacity: 200000, warmup: 100000, beta_steps: 7000000}
train: {episodes: 35000}
eval: {every: 250}
setup: {init: torch, window: 20, rank_by: length}
