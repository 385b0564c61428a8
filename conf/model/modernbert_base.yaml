# @package _global_
model:
  pretrained: answerdotai/ModernBERT-base
