# @package _global_
# General-purpose defaults for Gymnasium environments, not taken from a paper.
defaults:
  - /setup/gym: ${actions}
  - _self_

replay: {beta_steps: 100000}
train: {episodes: null, max_steps: 100000}
eval:
  # Evaluate at step intervals, since the budget is in steps, unless eval.every is set.
  every_steps: ${grouplearn.match:${eval.every},null,1000,0}
