# @package _global_
defaults:
  - override /roster: a64
  - override /epsilon: per_episode
  - override /protocol: cs_dqn

env:
  kind: lunar_lander
  max_steps: 1000
