# Supervised fine-tuning of SmolLM2-135M with a LoRA adapter, on the same data as sft.
defaults:
  - sft
  - _self_

model:
  optim:
    lr: 5.0e-4
model_alignment_strategy:
  peft:
    lora_rank: 16
    lora_alpha: 32
    target_modules: [q_proj, k_proj, v_proj, o_proj]
