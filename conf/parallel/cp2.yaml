# @package _global_
trainer:
  devices: 2
distributed_strategy:
  context_parallel_size: 2
