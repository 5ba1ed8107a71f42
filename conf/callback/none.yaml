# @package _global_
callback: null
