# @package _global_
model:
  optim:
    name: sgd
    lr: 1.0e-3
    momentum: 0.9
