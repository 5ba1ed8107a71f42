# @package _global_
train: {max_steps: 20000}
replay: {beta_steps: 20000}
