"""LoRA: freeze a model, and give some of its blocks' matrices a low-rank update to learn.

Users choose the matrices as they do in PEFT, by the names that `transformers` gives the modules.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from loomtrain.errors import UserError, short_list
from loomtrain.models.base import Model
from loomtrain.models.layers import meta_parameter
from loomtrain.models.linear import INPUTS, Linear
from loomtrain.models.param_spec import Role

ALL_LINEAR = "all-linear"
_KEY = "model_alignment_strategy.peft"

# NxDT fuses these projections. Those that are targeted by the fused name share one A.
_FUSED_NAMES = {
    "query": "qkv_proj",
    "key": "qkv_proj",
    "value": "qkv_proj",
    "gate": "gate_up_proj",
    "up": "gate_up_proj",
}


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    bias: str  # which biases learn: none, all or lora_only
    targets: str | tuple[str, ...]  # a pattern for a module's whole name, or ends of names
    whole: tuple[str, ...] = ()  # ends of the names of modules that are trained whole

    def targets_matching(self, hf_name: str) -> list[str]:
        """Return the targets that choose the module of that name."""
        if not isinstance(self.targets, str):
            return _ends_of(hf_name, self.targets)
        if self.targets == ALL_LINEAR or re.fullmatch(self.targets, hf_name):
            return [self.targets]
        return []


def apply_lora(model: Model, lora: Lora) -> None:
    """Add the adapters, and freeze all else but the modules and biases that `lora` trains."""
    whole_modules = trained_whole(model, lora)
    candidates = {
        name: module
        for name, module in model.blocks.named_modules(prefix="blocks")
        if isinstance(module, Linear) and name not in whole_modules
    }
    _check_targets(model, lora, candidates)

    adapted_modules = set()
    shared_a: dict[str, nn.Parameter] = {}  # by the name that was targeted
    for name, linear in candidates.items():
        targeted_name = _targeted_name(model, lora, name)
        if targeted_name is None:
            continue
        if targeted_name not in shared_a:
            shared_a[targeted_name] = meta_parameter(lora.rank, linear.weight.shape[INPUTS])
        linear.add_lora(shared_a[targeted_name], lora.alpha / lora.rank, lora.dropout)
        adapted_modules.add(name)

    for name, parameter in model.named_parameters():
        role = model.spec_of(name).role
        module = _module_of(name)
        if role is Role.LORA or module in whole_modules:
            continue
        trains_bias = lora.bias == "all" or (lora.bias == "lora_only" and module in adapted_modules)
        if role is Role.BIAS and trains_bias:
            continue
        parameter.requires_grad_(False)


def trained_whole(model: Model, lora: Lora) -> list[str]:
    """Return our names of the modules that LoRA leaves to learn.

    They are those that were asked for, a classifier's new head, and whatever is tied to these.
    """
    hf_names = []
    chosen = set()
    for name, _ in model.named_parameters(remove_duplicate=False):
        spec = model.spec_of(name)
        if spec.expert_dim is not None:  # `transformers` has no one module for these
            continue
        module = _module_of(name)
        name_on_disk = hf_module_name(model, module)
        own_names = [name_on_disk, model.architecture.family.name_in_memory(name_on_disk)]
        hf_names += own_names
        if spec.is_for_classifying or any(_ends_of(own, lora.whole) for own in own_names):
            chosen.add(module)
    _check_whole_modules(lora, hf_names)

    modules = []
    for aliases in model.aliases().values():
        tied_modules = [_module_of(name) for name in aliases]
        if not chosen.isdisjoint(tied_modules):
            modules += tied_modules
    return list(dict.fromkeys(modules))


def hf_module_name(model: Model, name: str) -> str:
    """Return what `transformers` calls one of our modules."""
    preferred, *_ = model.architecture.hugging_face_names(f"{name}.weight")
    return preferred.removesuffix(".weight")


def _targeted_name(model: Model, lora: Lora, name: str) -> str | None:
    """Return the name by which `lora` targets one of our linear layers, if it does."""
    for hf_name in _names_for_targeting(model, name):
        if lora.targets_matching(hf_name):
            return hf_name
    return None


def _names_for_targeting(model: Model, name: str) -> list[str]:
    """Return a linear layer's name in `transformers`, and then its fused name if it has one.

    The fused name is last so that a broad pattern means what it does in PEFT.
    """
    hf_name = hf_module_name(model, name)
    fused_name = _FUSED_NAMES.get(_last_word(name))
    if fused_name is None:
        return [hf_name]
    return [hf_name, f"{_module_of(hf_name)}.{fused_name}"]


def _check_targets(model: Model, lora: Lora, candidates: Iterable[str]) -> None:
    """Refuse a target that matches none of those linear layers."""
    unmatched = {lora.targets} if isinstance(lora.targets, str) else set(lora.targets)
    known = set()
    for name in candidates:
        for hf_name in _names_for_targeting(model, name):
            unmatched.difference_update(lora.targets_matching(hf_name))
            known.add(_last_word(hf_name))
    if not unmatched:
        return

    problem = (
        f"{_KEY}.target_modules has {short_list(sorted(unmatched))}, "
        "which matches no linear layer of a block."
    )
    if model.architecture.experts:
        problem += " Experts and their router take no adapter."
    raise UserError(f"{problem} Use {short_list(sorted(known), 12)}, or {ALL_LINEAR}.")


def _check_whole_modules(lora: Lora, hf_names: list[str]) -> None:
    """Refuse a module to train whole that is none of those."""
    unmatched = set(lora.whole)
    for hf_name in hf_names:
        unmatched.difference_update(_ends_of(hf_name, lora.whole))
    if unmatched:
        known = dict.fromkeys(_last_word(hf_name) for hf_name in hf_names)
        raise UserError(
            f"{_KEY}.modules_to_save has {short_list(sorted(unmatched))}, which the model lacks. "
            f"Use {short_list(known, 20)}."
        )


def _ends_of(name: str, ends: Iterable[str]) -> list[str]:
    """Return those of `ends` with which a dotted name ends, in whole words."""
    return [end for end in ends if f".{name}".endswith(f".{end}")]


def _module_of(name: str) -> str:
    module, _, _ = name.rpartition(".")
    return module


def _last_word(name: str) -> str:
    _, _, word = name.rpartition(".")
    return word
