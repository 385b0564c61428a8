# @package _global_
model:
  pretrained: EleutherAI/pythia-70m
