# @package _global_
# loomtrain chooses these for the ranks at hand, except those that the command line sets.
distributed_strategy:
  auto:
    - distributed_strategy.tensor_model_parallel_size
    - distributed_strategy.pipeline_model_parallel_size
    - distributed_strategy.virtual_pipeline_model_parallel_size
    - distributed_strategy.context_parallel_size
    - distributed_strategy.expert_model_parallel_size
    - distributed_strategy.zero_stage
    - distributed_strategy.zero_shard_size
    - data.micro_batch_size
    - model.activations_checkpoint_granularity
    - model.activations_checkpoint_recompute
