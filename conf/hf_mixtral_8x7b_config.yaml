# Pretrain Mixtral-8x7B, a mixture of experts, on eight nodes of eight devices.
defaults:
  - model: mixtral_8x7b
  - parallel: tp8_pp4
  - optim: adamw_cosine
  - precision: mixed_precision
  - _self_

trainer:
  devices: 8
  num_nodes: 8
  max_steps: 10000
  log_every_n_steps: 10
  gradient_clip_val: 1.0
data:
  train_dir: null  # set this to pre-tokenized data, or to raw text along with data.tokenizer.type
  seq_length: 4096
  global_batch_size: 1024
model:
  optim:
    sched:
      warmup_steps: 1000
      min_lr: 3.0e-5
