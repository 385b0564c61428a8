# @package _global_
precision:
  type: auto
