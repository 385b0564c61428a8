# Continue pretraining DistilGPT2 on WikiText-2.
defaults:
  - model: distilgpt2
  - data: wikitext2
  - optim: adamw_linear
  - _self_

trainer:
  validate_first: true
  gradient_clip_val: 1.0
data:
  seq_length: 1024
  global_batch_size: 8
