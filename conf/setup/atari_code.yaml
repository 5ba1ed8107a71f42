# @package _global_
# Dopamine's DQN with Adam, from its dopamine/jax/agents/dqn/configs/dqn.gin.
learner:
  lr: 6.25e-5
  eps: 1.5e-4
  gamma: 0.99
  batch_size: 32
  loss: squared
  update_every: 4
  target: steps
  target_every: 8000
replay: {capacity: 1000000, warmup: 20000, beta_steps: 50000000}
train: {episodes: null, max_steps: 50000000}
eval:
  epsilon: 0.001  # otherwise a greedy policy that never serves the ball scores 0
  # Evaluate at step intervals, since the budget is in steps, unless eval.every is set.
  every_steps: ${grouplearn.match:${eval.every},null,50000,0}
setup: {init: glorot}
