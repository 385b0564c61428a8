# @package _global_
# Two data-parallel ranks that start on any machine.
trainer:
  accelerator: cpu
  devices: 2
