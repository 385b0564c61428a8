# @package _global_
trainer:
  devices: 2
distributed_strategy:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
