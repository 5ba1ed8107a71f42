# @package _global_
# The defaults are already those for discrete actions.
