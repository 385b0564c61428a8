# @package _global_
trainer:
  devices: auto
distributed_strategy:
  tensor_model_parallel_size: 8
  pipeline_model_parallel_size: 4
