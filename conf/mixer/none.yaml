# @package _global_
mixer: null
