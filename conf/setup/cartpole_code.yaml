# @package _global_
env: {pole_limit: 12, max_steps: 200, success_from: 196, cap_is_terminal: false}
learner: {lr: 1.0e-4, gamma: 0.9, batch_size: 32, double: true, loss: squared, target: episodes}
replay: {capacity: 10000, warmup: 33, beta_steps: 10000}
train: {episodes: 100}
eval: {measure: length}
setup: {init: glorot, window: null, rank_by: length, opposites: [[0, 1]], otherwise: repeat}
