# @package _global_
defaults: [mario_code, _self_]

learner: {double: false, loss: squared, update_every: 1, target: episodes, target_every: 1}
replay: {warmup: 1000}
