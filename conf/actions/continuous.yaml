# @package _global_
defaults:
  - override /algorithm: sac
  - override /epsilon: none

learner:
  target: polyak
  tau: 0.005
