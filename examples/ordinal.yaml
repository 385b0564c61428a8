# From the repository's root: loomtrain train examples/ordinal.yaml
# It downloads nothing. The reviews are made up and model-labelled, and too few to learn more than a few words from.
defaults:
  - model: tiny_llama
  - _self_

task:
  _target_: ordinal.py:Ordinal
  stars: 5
trainer:
  max_steps: 40
data:
  train_dir: examples/reviews.csv
  val_fraction: 0.2
  seq_length: 32
  global_batch_size: 8
  tokenizer:
    vocab_size: 400
model:
  optim:
    lr: 1.0e-3
