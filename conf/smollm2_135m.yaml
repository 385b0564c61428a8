# Continue pretraining SmolLM2-135M, a small Llama, on WikiText-2.
defaults:
  - model: smollm2_135m
  - data: wikitext2
  - optim: adamw_cosine
  - _self_

trainer:
  validate_first: true
  gradient_clip_val: 1.0
data:
  seq_length: 1024
  global_batch_size: 2
model:
  optim:
    lr: 1.0e-4
    sched:
      warmup_steps: 2
