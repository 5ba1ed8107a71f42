# @package _global_
defaults:
  - override /roster: mario_luigi
  - override /selector: performance
  - override /epsilon: per_step

env:
  kind: mario
  skip: 4
  size: 84
  stack: 4
  eval_noops: 30
