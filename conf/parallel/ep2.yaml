# @package _global_
trainer:
  devices: 2
distributed_strategy:
  expert_model_parallel_size: 2
