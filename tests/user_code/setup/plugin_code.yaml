# @package _global_
defaults: [gym_code, _self_]
