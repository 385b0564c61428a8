# @package _global_
model:
  pretrained: FacebookAI/roberta-base
