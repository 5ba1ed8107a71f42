# @package _global_
learner: {lr: 1.0e-3, loss: squared, update_every: 2, n_step: 3}
train: {max_steps: 200000}
replay: {beta_steps: 200000}
