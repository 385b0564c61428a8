# @package _global_
model:
  pretrained: Qwen/Qwen3-0.6B
