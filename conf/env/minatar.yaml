# @package _global_
defaults:
  - override /roster: minatar
  - override /epsilon: minatar
  - override /decision: margin

env:
  kind: minatar
  game: breakout
  sticky: 0.1
  all_actions: true
  max_steps: 10000
