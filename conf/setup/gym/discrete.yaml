# @package _global_
# Standard Double DQN hyperparameters for small tasks.
learner:
  lr: 5.0e-4
  gamma: 0.99
  batch_size: 64
  double: true
  loss: huber
  target: steps
  target_every: 500
replay: {capacity: 100000, warmup: 1000}
