"""Tensor, sequence, pipeline and data parallelism, and the process groups that they run on."""
