# @package _global_
communication: null
