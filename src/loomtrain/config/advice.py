"""The fix for a key that is no setting, or for a value that its setting does not take.

A wrong guess is worse than none, since users follow it.
"""

import math
from collections.abc import Iterable
from difflib import SequenceMatcher
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from loomtrain.config.convert import LARGEST_INTEGER
from loomtrain.config.schema import WeightedSource
from loomtrain.config.schema.declare import Rules, rules_of
from loomtrain.config.settings import SECTION_KEYS, SETTINGS, Setting, alternatives, members
from loomtrain.config.values import shown
from loomtrain.errors import suggest
from loomtrain.specs.tasks import ALIGNMENT_TASKS

# For some of our settings, the ends of the keys that other trainers have for them.
_NAMES_IN_OTHER_TRAINERS = {
    "model.optim.lr": "learning_rate max_lr",
    "model.optim.name": "optimizer optimizer.name optim.type",
    "model.optim.sched.name": "lr_scheduler lr_scheduler_type scheduler scheduler.name sched.type",
    "model.pretrained": "model.name model.path model_name model_name_or_path base_model",
    "data.train_dir": "dataset data.name data.path train_file",
    "data.val_dir": "val_file validation_file eval_dataset",
    "data.global_batch_size": "batch_size train_batch_size gradient_accumulation_steps",
    "data.micro_batch_size": "per_device_train_batch_size",
    "data.seq_length": "max_length max_seq_length seq_len sequence_len block_size cutoff_len",
    "data.tokenizer.type": "tokenizer.name tokenizer.path",
    "trainer.max_epochs": "epochs num_epochs num_train_epochs",
    "trainer.max_steps": "trainer.steps",
    "trainer.devices": "gpus",
    "trainer.gradient_clip_val": "max_grad_norm",
    "trainer.val_check_interval": "eval_steps",
    "exp_manager.explicit_log_dir": "output_dir default_root_dir",
    "exp_manager.checkpoint_callback_params.every_n_train_steps": "save_steps",
    "precision.type": "trainer.precision bf16",
    "model_alignment_strategy.orpo.beta": "orpo.kl_beta",
    "model_alignment_strategy.peft.lora_rank": "lora_r peft.r lora.r",
}
# Each of these is a slip away from one of ours, and something else entirely.
_METHODS_OF_OTHER_TRAINERS = frozenset(
    ["grpo", "gspo", "dapo", "ppo", "rloo", "kto", "ipo", "cpo", "simpo", "xpo"]
)
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    NoneType: "null",
}
_SIMILARITY_OF_A_SLIP = 0.65
_LONGEST_COMPARED = 99  # characters; comparing takes quadratic time


class _Fit(NamedTuple):
    """How well a known key fits a written one. The fields are compared in this order."""

    shared_sections: int
    same_name: bool
    ends_with_written_key: bool
    same_sections: bool


def fix_for_key(key: str, value: Any) -> str:
    """Say what to write in place of a key that is not a setting."""
    if key in SETTINGS:  # a file has it as one key with dots
        opening = ": {".join(key.split("."))
        closing = "}" * key.count(".")
        return f"In a file, nest it: {opening}: {shown(value)}{closing}"

    _, _, name = key.rpartition(".")
    if name.lower() in _METHODS_OF_OTHER_TRAINERS:
        return f"loomtrain has no {name.upper()}. Its methods are {', '.join(ALIGNMENT_TASKS)}."

    # The key within a mapping says more than the section's name does.
    meant = _best_fits(_first_key_within(key, value), SETTINGS)
    if not meant:
        meant = _best_fits(key, sorted(SECTION_KEYS))
    if meant:
        return f"Did you mean {' or '.join(meant)}?"

    neighbours = _names_beside(key)
    if neighbours:
        return f"Use one of: {', '.join(neighbours)}."
    return "docs/config-reference.md lists the settings."


def _first_key_within(key: str, value: Any) -> str:
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    return key


def _names_beside(key: str) -> list[str]:
    """List the settings and sections of the section in which the key stands."""
    section, dot, _ = key.rpartition(".")
    prefix = section + dot
    names = set()
    for known in SETTINGS:
        if known.startswith(prefix):
            name, _, _ = known.removeprefix(prefix).partition(".")
            names.add(name)
    return sorted(names)


def _best_fits(key: str, candidates: Iterable[str]) -> list[str]:
    """Return the candidates that fit a written key best, or none if none fits."""
    for setting_key, endings in _NAMES_IN_OTHER_TRAINERS.items():
        if any(f".{key}".endswith(f".{ending}") for ending in endings.split()):
            return [setting_key]

    fits = {}
    for candidate in candidates:
        fit = _fit(key, candidate)
        if fit is not None:
            fits[candidate] = fit
    best = max(fits.values(), default=None)
    return [candidate for candidate, fit in fits.items() if fit == best]


def _fit(written_key: str, known_key: str) -> _Fit | None:
    *written_sections, written_name = written_key.split(".")
    *known_sections, known_name = known_key.split(".")
    shared_sections = 0
    for written in written_sections:
        if any(_is_slip_for(written, known) for known in known_sections):
            shared_sections += 1

    # A part of a name, as `beta` is of `kl_beta`, is enough only within the section.
    is_in_its_section = shared_sections > 0 and shared_sections == len(known_sections)
    is_part = is_in_its_section and known_name.endswith(f"_{written_name}")
    if not is_part and not _is_slip_for(written_name, known_name):
        return None
    return _Fit(
        shared_sections=shared_sections,
        same_name=written_name == known_name,
        ends_with_written_key=known_key.endswith(f".{written_key}"),
        same_sections=written_sections == known_sections,
    )


def _is_slip_for(written: str, known: str) -> bool:
    """Compare two names word by word.

    As a whole, `min_steps` is as close to `max_steps` as a slip is, and it means something else.
    """
    written_words = written.lower().replace("-", "_").split("_")
    known_words = known.split("_")
    if len(written_words) != len(known_words):
        return "".join(written_words) == "".join(known_words)
    for written_word, known_word in zip(written_words, known_words, strict=True):
        similarity = SequenceMatcher(None, written_word[:_LONGEST_COMPARED], known_word).ratio()
        if similarity <= _SIMILARITY_OF_A_SLIP:
            return False
    return True


def fix_for_value(setting: Setting, value: Any) -> str:
    """Say what to write in place of a value that the setting does not take."""
    if setting.key == "task" and not isinstance(value, dict) and "." not in str(value):
        return _fix_for_task_name(setting, str(value))
    if setting.rules.target:
        return (
            "Name your own code as {_target_: package.module.Name} or "
            "{_target_: path/to/file.py:Name}."
        )
    if get_origin(setting.annotation) is Literal:
        return suggest(str(value), get_args(setting.annotation))
    if _lacks_quotes(setting, value):
        return (
            "Give text. In a file, put it in quotes: YAML takes words such as no and on for false "
            "and true."
        )

    allowed = describe(setting.annotation, setting.rules)
    is_huge = type(value) in (int, float) and LARGEST_INTEGER < abs(value) < math.inf
    if is_huge and setting.rules.most is None:
        return f"Give {allowed}, with fewer digits."
    return f"Give {allowed}."


def _fix_for_task_name(setting: Setting, name: str) -> str:
    if name in ALIGNMENT_TASKS:
        return f"Use task=causal_lm model_alignment_strategy.{name}={{}}"
    built_in_names, _ = alternatives(setting.annotation)
    return suggest(name, get_args(built_in_names))


def _lacks_quotes(setting: Setting, value: Any) -> bool:
    """Return whether YAML has read what was meant as text as a switch or a number."""
    if isinstance(value, bool | float):
        return str in alternatives(setting.annotation)
    if setting.key not in ("data.label_names", "data.class_weights"):
        return False
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    return isinstance(value, list) and any(isinstance(item, bool) for item in value)


def describe(annotation: Any, rules: Rules) -> str:
    """Say in words which values a setting takes."""
    bounds = []
    if rules.least is not None:
        bounds.append(f"{rules.least} or more")
    if rules.above is not None:
        bounds.append(f"above {rules.above}")
    if rules.below is not None:
        bounds.append(f"below {rules.below}")
    if rules.most is not None:
        bounds.append(f"at most {rules.most:,}")

    if not bounds:
        return _describe_type(annotation)
    return f"{_describe_type(annotation)} ({' and '.join(bounds)})"


def _describe_type(annotation: Any) -> str:
    allowed = alternatives(annotation)
    if len(allowed) > 1:
        return " or ".join(_describe_type(alternative) for alternative in allowed)
    if get_origin(annotation) is Literal:
        return " or ".join(get_args(annotation))
    if get_origin(annotation) is tuple:
        item_type, rest = get_args(annotation)
        container = "a list" if rest is ... else "a list of two"
        return f"{container}, each {_describe_type(item_type)}"
    if annotation is WeightedSource:
        entries = [
            f"{member.name}: {describe(member.type, rules_of(member))}"
            for member in members(WeightedSource)
        ]
        return "{" + ", ".join(entries) + "}"
    return _TYPE_NAMES.get(annotation, "a mapping")
