# @package _global_
precision:
  type: fp32
