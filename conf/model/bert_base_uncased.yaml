# @package _global_
model:
  pretrained: google-bert/bert-base-uncased
