# @package _global_
trainer:
  devices: auto
distributed_strategy:
  zero_stage: 3
