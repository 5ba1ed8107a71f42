# @package _global_
# The settings of the code published with the group-learning paper.
protocol: code
