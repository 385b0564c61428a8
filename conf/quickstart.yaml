# The default recipe: pretrain a tiny Llama on two CPU ranks. It downloads no model or data.
defaults:
  - model: tiny_llama
  - parallel: cpu2
  - data: python_docs
  - optim: adamw_cosine
  - precision: auto
  - _self_

trainer:
  max_steps: 500
  gradient_clip_val: 1.0
data:
  seq_length: 128
  global_batch_size: 8
  micro_batch_size: auto
  tokenizer:
    vocab_size: 2048
model:
  optim:
    lr: 3.0e-3
    sched:
      warmup_steps: 20
