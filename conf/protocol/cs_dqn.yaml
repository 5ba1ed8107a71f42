# @package _global_
# The settings of the CS-DQN paper. sharing=shared gives its DQN baseline.
defaults:
  - override /roster: a24
  - override /epsilon: per_update

protocol: cs_dqn
setup: {explore: voters}
