"""Tiny pretrained models that vary in what published ones vary in."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from helpers.zoo import BY_FAMILY
from loomtrain.specs.families import FAMILIES

NEW_TOKENS = ["<warp>", "<weft>"]
_SPECIAL_TOKENS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<sep>"]
_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
_POSITIONS = 64
# What a training script leaves in the config.json that it saves. The kernels have made-up names,
# since `transformers` would look for a real one on the Hub.
_LEFTOVER_KEYS = {
    "attn_implementation": "not_installed",
    "experts_implementation": "not_installed",
    "return_dict": False,
    "chunk_size_feed_forward": 7,
}


@dataclass(frozen=True)
class Base:
    family: str
    tied: bool = False
    tokenizer: str = "bytes"  # or `words`: BERT's, which gives token types
    pad: str = "own"  # or `missing`, or `added` past the end of the model's vocabulary
    new_tokens: bool = False  # whether the tokenizer has NEW_TOKENS, which the model lacks
    names: str = "disk"  # or `memory`: `transformers` saves tensors under either
    leftovers: bool = False

    def save(self, folder):
        """Save a language model with random weights, and its tokenizer."""
        tokenizer = self._tokenizer()
        model = self._model(vocab_size=len(tokenizer))
        model.save_pretrained(folder, save_original_format=self.names == "disk")
        if self.leftovers:
            self._add_leftovers(Path(folder, "config.json"))

        if self.new_tokens:
            tokenizer.add_tokens(NEW_TOKENS)
        if self.pad == "added":
            tokenizer.add_special_tokens({"pad_token": "<new pad>"})
        tokenizer.save_pretrained(folder)

    def _tokenizer(self):
        roles = _ROLES | {"pad_token": "<pad>" if self.pad == "own" else None}
        # `transformers` gives a qwen2 model Qwen's tokenizer, whatever its files say.
        if self.tokenizer == "words" and self.family != "qwen2":
            vocabulary = _numbered([*_SPECIAL_TOKENS, *(f"w{number}" for number in range(40))])
            return transformers.BertTokenizer(
                vocabulary, cls_token="<s>", sep_token="<sep>", **roles
            )
        vocabulary = _numbered([*_SPECIAL_TOKENS, *"w0123456789ĠĊ", "Ġw"])
        kind = transformers.Qwen2Tokenizer if "qwen" in self.family else transformers.GPT2Tokenizer
        return kind(vocab=vocabulary, merges=[("Ġ", "w")], **roles)

    def _model(self, vocab_size):
        is_causal = FAMILIES[self.family].causal
        name = f"{self.family}+{'lm' if is_causal else 'masked'}"
        class_name, settings = copy.deepcopy(BY_FAMILY[name])
        settings |= {"vocab_size": vocab_size, "tie_word_embeddings": self.tied}
        if is_causal and self.pad != "own":
            settings["pad_token_id"] = None
        if "num_experts" in settings:  # torch's grouped product wants aligned rows
            settings |= {key: 16 for key in settings if key.endswith("intermediate_size")}
        if self.family == "phi3":  # past this length, `transformers` goes by a batch's longest
            settings["original_max_position_embeddings"] = _POSITIONS - 4

        model_class = getattr(transformers, class_name)
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings))
        with torch.no_grad():  # zero biases and unit norms would hide mistakes
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        return model

    def _add_leftovers(self, path):
        config = json.loads(path.read_text()) | _LEFTOVER_KEYS
        if "output_router_logits" in config:
            config["output_router_logits"] = True
        path.write_text(json.dumps(config))


def _numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}
