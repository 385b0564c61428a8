"""What start-up says of a model and its data together."""

import re

from helpers.one_device import inputs_of


def test_lora_warns_of_new_tokens_that_it_leaves_frozen_until_the_advice_is_followed(zoo):
    settings = zoo.config("llama"), "model_alignment_strategy.peft.lora_rank=2", "model.vocab_size=70"
    [warning] = (notice for notice in inputs_of(*settings).task.notices if "LoRA" in notice)
    advice = re.search(r"Set (\S+=\[embed_tokens,lm_head\])", warning)[1]
    assert "LoRA" not in str(inputs_of(*settings, advice).task.notices + inputs_of(*settings[:2]).task.notices)
