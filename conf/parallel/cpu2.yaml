# @package _global_
# Two data parallel ranks on the CPU, so it works on any machine.
trainer:
  accelerator: cpu
  devices: 2
