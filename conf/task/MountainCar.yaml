# @package _global_
# The velocity, which matters most, stays within ±0.07. Unscaled, most runs never reach the flag.
env: {rescale: true}
learner: {lr: 1.0e-3, loss: squared, update_every: 2, n_step: 4}
