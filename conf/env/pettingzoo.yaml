# @package _global_
defaults:
  - override /roster: a64
  - override /epsilon: linear
  - override /sharing: private

env:
  kind: pettingzoo
  id: ???
  kwargs: {}
  wrappers: []
  max_steps: null
  nondeterministic: false
