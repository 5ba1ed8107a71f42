# @package _global_
# No hyperparameter preset: the setup's values apply.
