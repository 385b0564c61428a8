# @package _global_
trainer:
  devices: 8
distributed_strategy:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
