# @package _global_
precision:
  type: mixed_precision
