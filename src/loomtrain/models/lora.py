"""LoRA: freeze a model, and give some of its blocks' matrices a low-rank update to learn."""

import re
from dataclasses import dataclass

from torch import nn

from loomtrain.errors import UserError, short_list
from loomtrain.models.base import Model
from loomtrain.models.layers import meta_parameter
from loomtrain.models.linear import Linear

# NxDT fuses these projections, so their updates share one A.
_FUSED = {"qkv_proj": ("query", "key", "value"), "gate_up_proj": ("gate", "up")}
_NEW_HEAD = ("head.pooler.", "head.classifier.")


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    bias: str  # which biases learn: none, all or lora_only
    targets: str | tuple[str, ...]  # a pattern for a module's whole name, or ends of names

    def matches(self, name: str) -> list[str]:
        if isinstance(self.targets, str):
            return [self.targets] * bool(re.fullmatch(self.targets, name))
        return [target for target in self.targets if f".{name}".endswith(f".{target}")]


def apply_lora(model: Model, lora: Lora) -> None:
    could_learn = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    model.requires_grad_(False)
    matched: set[str] = set()
    known: set[str] = set()
    shared: dict[str, nn.Parameter] = {}
    for name, module in model.blocks.named_modules(prefix="blocks"):
        if not isinstance(module, Linear):
            continue
        theirs = model.architecture.hugging_face_names(f"{name}.weight")[0].removesuffix(".weight")
        fused = [f"{theirs.rpartition('.')[0]}.{each}" for each, parts in _FUSED.items() if name.endswith(parts)]
        known |= {each.rpartition(".")[2] for each in (theirs, *fused)}
        # The fused name counts only where the plain one does not match, so that a broad pattern means what PEFT's does.
        group = next((each for each in (theirs, *fused) if lora.matches(each)), None)
        matched |= {target for each in (theirs, *fused) for target in lora.matches(each)}
        if group:
            outputs, inputs = module.weight.shape
            module.lora_a = shared.setdefault(group, meta_parameter(lora.rank, inputs))
            module.lora_b = meta_parameter(outputs, lora.rank)
            module.lora_scale, module.lora_dropout.rate = lora.alpha / lora.rank, lora.dropout
    if missing := sorted(({lora.targets} if isinstance(lora.targets, str) else set(lora.targets)) - matched):
        raise UserError(
            f"model_alignment_strategy.peft.target_modules has {short_list(missing)}, which matches no linear layer "
            f"of a block. Use {short_list(sorted(known), 12)}."
        )
    for name, parameter in model.named_parameters():
        adapted = getattr(model.get_submodule(name.rpartition(".")[0]), "lora_b", None) is not None
        bias = name.endswith(".bias") and (lora.bias == "all" or (lora.bias == "lora_only" and adapted))
        if name in could_learn and (bias or name.startswith(_NEW_HEAD)):
            parameter.requires_grad_(True)
