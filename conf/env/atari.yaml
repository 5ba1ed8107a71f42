# @package _global_
defaults:
  - override /roster: nature
  - override /epsilon: atari
  - override /decision: margin

env:
  kind: atari
  game: Pong
  sticky: 0.25
  noops: 0
  all_actions: false
  max_steps: 27000
  terminal_on_life_loss: false
