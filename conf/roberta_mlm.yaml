# Continue RoBERTa's masked language model pretraining on WikiText-2.
defaults:
  - model: roberta_base
  - data: wikitext2
  - optim: adamw_linear
  - _self_

task: masked_lm
trainer:
  max_epochs: 3
  validate_first: true
  check_val_every_n_epoch: 1
  gradient_clip_val: 1.0
data:
  seq_length: 512
  global_batch_size: 32
  micro_batch_size: auto
