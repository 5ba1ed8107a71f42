# @package _global_
defaults: [cartpole_code, _self_]

env: {pole_limit: 15, success_from: 195, cap_is_terminal: true}
learner: {double: false}
replay: {warmup: 1000, beta_steps: 40000}
# The paper does not state train.episodes, setup.init or setup.window.
train: {episodes: 300}
setup: {init: torch, window: 5}
