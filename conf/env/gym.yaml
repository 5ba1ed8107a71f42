# @package _global_
defaults:
  - override /roster: a64
  - override /epsilon: linear
  - override /decision: margin

env:
  kind: gym
  id: ???
  kwargs: {}
  wrappers: []
  max_steps: null
  rescale: false
