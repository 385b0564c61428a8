# Fine-tune BERT to classify your own texts. Add: data.train_dir=tickets.csv data.text_column=body data.label_column=queue
defaults:
  - model: bert_base_uncased
  - optim: adamw_linear
  - _self_

task: classification
trainer:
  max_epochs: 3
  check_val_every_n_epoch: 1
  gradient_clip_val: 1.0
data:
  val_fraction: 0.1
  global_batch_size: 16
  micro_batch_size: auto
model:
  optim:
    sched:
      warmup_ratio: 0.06
