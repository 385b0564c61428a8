"""Tensor, sequence, pipeline and data parallelism, driven by a model's sharding table."""
