# @package _global_
# The general-purpose defaults of env=gym, with the discount factor that is usual on MPE tasks.
defaults:
  - gym_code
  - _self_

learner:
  gamma: 0.9  # at 0.99, QMIX diverges on tasks that end only by truncation
