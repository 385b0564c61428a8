# @package _global_
model:
  pretrained: HuggingFaceTB/SmolLM2-135M
