# @package _global_
# Standard SAC hyperparameters for small tasks.
learner:
  lr: 1.0e-3
  gamma: 0.99
  batch_size: 64
replay: {capacity: 100000, warmup: 1000}
