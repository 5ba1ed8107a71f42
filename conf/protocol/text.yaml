# @package _global_
# The settings that the text of the group-learning paper states.
protocol: text
