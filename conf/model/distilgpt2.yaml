# @package _global_
model:
  pretrained: distilbert/distilgpt2
