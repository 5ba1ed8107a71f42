# @package _global_
# The DQN of Young and Tian (2019), from their examples/dqn.py.
learner:
  lr: 2.5e-4
  gamma: 0.99
  batch_size: 32
  loss: huber
  optimizer: centered_rmsprop
  alpha: 0.95
  eps: 0.01
  target: steps
  target_every: 1000
replay: {capacity: 100000, warmup: 5000, beta_steps: 5000000}
train: {episodes: null, max_steps: 5000000}
eval:
  episodes: 30
  # Evaluate at step intervals, since the budget is in steps, unless eval.every is set.
  every_steps: ${grouplearn.match:${eval.every},null,10000,0}
