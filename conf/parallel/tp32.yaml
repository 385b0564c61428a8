# @package _global_
trainer:
  devices: auto
distributed_strategy:
  tensor_model_parallel_size: 32
  pipeline_model_parallel_size: 1
