# @package _global_
defaults:
  - override /roster: cells
  - override /epsilon: win_rate
  - override /protocol: cs_dqn

env:
  kind: maze
  layout: 7x7
