# Pretrain a tiny Llama at a stable learning rate, and keep checkpoints to branch cool-downs from.
defaults:
  - model: tiny_llama
  - data: python_docs
  - optim: adamw_wsd
  - _self_

trainer:
  max_steps: 600
  gradient_clip_val: 1.0
exp_manager:
  checkpoint_callback_params:
    every_n_train_steps: 100
    save_top_k: -1
data:
  val_fraction: 0.05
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
      decay_steps: 50
