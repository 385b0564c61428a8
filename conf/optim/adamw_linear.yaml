# @package _global_
model:
  optim:
    name: adamw
    lr: 5.0e-5
    weight_decay: 0.0
    sched:
      name: LinearAnnealingWithWarmUp
