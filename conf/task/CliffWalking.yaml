# @package _global_
# The environment has no time limit, and an untrained greedy policy may never end an episode.
env: {max_steps: 200}
train: {max_steps: 50000}
replay: {beta_steps: 50000}
