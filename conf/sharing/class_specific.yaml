# @package _global_
defaults:
  - override /roster: a64  # a voting ensemble has a single width

sharing:
  kind: class_specific
  explore: ${setup.explore}
