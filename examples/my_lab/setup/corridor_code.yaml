# @package _global_
defaults: [gym_code, _self_]

replay: {warmup: 100}
train: {max_steps: 3000}
