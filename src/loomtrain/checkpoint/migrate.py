"""What earlier releases stored, turned into what this one stores.

No other file knows of an older format.

Formats 1 and 2 did not record which settings were defaults. So their defaults stand here, and their
recipes in old_recipes/. tests/fixtures/ has checkpoints and whole runs of each.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from loomtrain.config.compose import CONF
from loomtrain.config.interpolation import map_texts
from loomtrain.config.request import ConfigRequest
from loomtrain.config.run_settings import OPTIONAL_SECTIONS, SOURCE, RunSettings
from loomtrain.config.secrets import storable
from loomtrain.config.settings import SETTINGS
from loomtrain.errors import UserError
from loomtrain.resolve.read import read
from loomtrain.specs.families.architecture import Architecture

_ALIGNMENT = "model_alignment_strategy"

# The keys that version 3 and all before it lacked, each with the value that behaves as they did.
_LACKED_BY_VERSION_3: dict[str, Any] = {
    # Reading files.
    # Tasks and labels.
    "data.spaces_begin_words": False,
    "data.merge_numeric_labels": True,
    "data.head_ignores_case": False,
    "data.read_numpy_lists": False,
    "data.decimal_mark": "either",
    # Tokenizers and exports.
    "data.tokenizer.truncation_side": "right",
    # Models and data sets on the Hub.
    # The step and its devices.
    "model.nxdt_written_by": "training",
    # Validation.
}
# The defaults of formats 1 and 2, for the keys that a stored run keeps. Those that are not listed
# were null.
_OLD_DEFAULTS: dict[str, Any] = {
    "task": "causal_lm",
    "seed": 1234,
    "exp_manager.export_model": True,
    "data.val_fraction": 0.0,
    "data.global_batch_size": 8,
    "data.micro_batch_size": 1,
    "data.shuffle": True,
    "data.text_column": "text",
    "data.label_column": "label",
    "data.mask_probability": 0.15,
    "data.split_special_tokens": False,
    "data.splits_string": "969,30,1",
    "data.eod_mask_loss": False,
    "data.reset_position_ids": False,
    "data.reset_attention_mask": False,
    "data.no_seqlen_plus_one_input_tokens": False,
    "model.weight_init_only": False,
    "model.do_layer_norm_weight_decay": False,
    "model.optim.name": "adamw",
    "model.optim.lr": 3e-4,
    "model.optim.sched.name": "constant",
    "model.optim.sched.warmup_steps": 0,
    "model.optim.sched.constant_steps": 0,
    f"{_ALIGNMENT}.sft.packing": False,
    f"{_ALIGNMENT}.dpo.truncation_mode": "keep_end",
    f"{_ALIGNMENT}.dpo.kl_beta": 0.1,
    f"{_ALIGNMENT}.orpo.truncation_mode": "keep_end",
    f"{_ALIGNMENT}.orpo.beta": 0.1,
    f"{_ALIGNMENT}.peft.lora_rank": 16,
    f"{_ALIGNMENT}.peft.lora_alpha": 32.0,
    f"{_ALIGNMENT}.peft.lora_dropout": 0.0,
    f"{_ALIGNMENT}.peft.lora_bias": "none",
    # They lacked the keys below, and behaved as these values do.
    "data.score_trained_rows": True,
    "data.split_long_rows": False,
    "data.scale_targets": False,
    "data.prompt_form": "plain",
    f"{_ALIGNMENT}.dpo.disable_dropout": False,
    f"{_ALIGNMENT}.orpo.disable_dropout": False,
    **_LACKED_BY_VERSION_3,
}
# They gave a Megatron file this `model.model_config` where `model.pretrained` had its own.
_UNUSED_MEGATRON_MODEL = {
    "model_type": "llama",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "attention_bias": True,
    "mlp_bias": True,
    "attention_dropout": 0.0,
    "hidden_dropout_prob": 0.1,
    "tie_word_embeddings": True,
    "initializer_range": 0.02,
    "scaled_init": True,
    "ffn_dropout": 0.0,
}
_OLD_LONGEST_EXAMPLE = 2048
_ABSENT: Any = object()

# The files of conf/ that have changed since, as they were.
_OLD_RECIPES = Path(__file__).with_name("old_recipes")
_OLD_VERSION = 2


def manifest_may_lack_checksum(manifest: dict[str, Any]) -> bool:
    """Return whether a manifest without a checksum is sound, as that of format 1 is.

    Beside a list of files, any other format number without a checksum is a flipped bit.
    """
    return manifest["format"] == 1 or "files" not in manifest


def upgrade_state(
    state: dict[str, Any], stored_format: int, read_file: Callable[[str], bytes]
) -> dict[str, Any]:
    """Return a state.json in today's form. `read_file` reads another of the checkpoint's files."""
    if stored_format >= 3:
        return state | {"settings": upgrade_settings(state["settings"])}
    data = state["data"]
    model = state["model"]
    head = model.get("head") or ("CLASSIFICATION" if model["classifies"] else "LM")

    # `trains` has the exact values, where config.yaml may have an unescaped `${`.
    written = _flat(_read_config(read_file("config.yaml"))) | state["trains"]
    run_settings = _completed(written, model["config"])

    return state | {
        "data": {"digests": {}} | data,
        "tokens_may_differ": "digests" not in data,
        "model": {"lora": None, "base": None} | model | {"head": head},
        "settings": run_settings.to_json(),
        "choices": choices_of_old_run(run_settings),
        "code": None,
        "run_id": None,
        "validation_digest": None,
        "began_from": run_settings.values[SOURCE],
    }


def upgrade_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Return stored `RunSettings` with a value for each key that has been added since."""
    values = dict(stored["values"])
    for key, setting in SETTINGS.items():
        section = key.rpartition(".")[0]
        section_is_off = section in OPTIONAL_SECTIONS and not values.get(section)
        if key not in values and not section_is_off:
            old_value = _LACKED_BY_VERSION_3.get(key, setting.default)
            values[key] = json.loads(json.dumps(old_value))
    return stored | {"values": values}


def choices_of_old_run(run_settings: RunSettings) -> dict[str, Any]:
    """Return, as they are stored today, the choices that formats 1 and 2 made from any data."""
    holds_out = run_settings.trained.get("data.val_fraction")
    return {"held_out": {"by": "position"} if holds_out else None, "tolerates_mistakes": True}


def upgrade_tensor_index(
    index: dict[str, Any], rows_in_a_chunk: Callable[[list[int]], int]
) -> tuple[dict[str, Any], dict[int, dict[str, Any]]]:
    """Return a tensors.json in today's form, and the ranks' own indexes if they have no files."""
    if "tensors" in index:
        return index, {}
    # Format 1 lists every chunk in one index. The manifest has the checksums of the ranks' whole
    # files.
    tensors = {}
    rank_indexes: dict[int, dict[str, Any]] = {}
    for name, tensor in index.items():
        shards = []
        for chunk in tensor["chunks"]:
            rank = int(chunk["file"].removeprefix("rank-").removesuffix(".bin"))
            place = {"offsets": chunk["offsets"], "sizes": chunk["sizes"]}
            size = math.prod(chunk["sizes"])
            shards.append(place | {"start": 0, "partition": size, "rank": rank, "stride": 1})

            rank_index = rank_indexes.setdefault(rank, {"chunks": {}})
            pieces = _split_chunk(chunk, rows_in_a_chunk(chunk["sizes"]))
            rank_index["chunks"].setdefault(name, []).extend(pieces)
        tensors[name] = {"shape": tensor["shape"], "shards": shards}
    return {"id": None, "ranks": 0, "tensors": tensors}, rank_indexes


def _split_chunk(chunk: dict[str, Any], most_rows: int) -> list[dict[str, Any]]:
    """Cut a chunk into pieces. A chunk is read whole, and those of format 1 may have any size."""
    first_row, *other_offsets = chunk["offsets"]
    rows, *other_sizes = chunk["sizes"]
    bytes_in_a_row = 4 * math.prod(other_sizes)
    return [
        {
            "offsets": [first_row + row, *other_offsets],
            "sizes": [min(most_rows, rows - row), *other_sizes],
            "at": chunk["at"] + row * bytes_in_a_row,
            "xxh3_64": None,
        }
        for row in range(0, rows, most_rows)
    ]


def settings_of_old_run(run_dir: Path, model_config: dict[str, Any] | None) -> RunSettings | None:
    """Read the settings of a run directory that has only a config.yaml.

    Return None if that is a user's own file.

    `model_config` is the config.json that the run trains, if a checkpoint or the exported model
    tells.
    """
    path = run_dir / "config.yaml"
    try:
        nested = _read_config(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} cannot be read ({error}). Copy it back from one of the run's checkpoints."
        ) from error
    sections = {"trainer", "exp_manager", "distributed_strategy", "compile"}
    if not isinstance(nested, dict) or not sections <= nested.keys():
        return None
    return _completed(_flat(nested), model_config)


def prompt_form_of_old_run(summary_metrics: dict[str, Any]) -> str | None:
    """Return the form of prompt that a run trained, if its checkpoints have the base's template."""
    return summary_metrics.get("prompt_form")


def as_formerly_read(request: ConfigRequest, version: int) -> RunSettings | None:
    """Return what a command meant to the version that stored a run.

    Return None if it meant what it means today.

    Its `asked` is then that of the run which the command began. Such a run did not record which
    keys were set, so there a key that was set to its default counts as chosen.
    """
    if version > _OLD_VERSION:
        return None
    with suppress(UserError):  # it does not work with the old recipes, so it began nothing
        # Naming another model did not leave the quickstart behind, so the file is read as it is
        # named.
        reading = read(request, built_in=(_OLD_RECIPES, CONF))
        if not reading.bad_values:
            today = RunSettings.of(reading.config)
            written = {key: today.values[key] for key in today.given & today.values.keys()}
            if reading.translation.model_source == "megatron":
                written.setdefault("model.model_config", _UNUSED_MEGATRON_MODEL)
            return _completed(written, None)
    return None


def _read_config(content: bytes) -> Any:
    """Parse a stored config.yaml. Nothing in it is interpolated, since it may be a stranger's."""
    try:
        nested = yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error

    def unescape(opening: re.Match[str]) -> str:
        backslashes = len(opening[1])
        is_escaped = backslashes % 2 == 1  # format 1 did not escape every one
        return "\\" * (backslashes // 2) + "${" if is_escaped else opening[0]

    return map_texts(nested, lambda text: re.sub(r"(\\*)\$\{", unescape, text))


def _flat(nested: dict[str, Any]) -> dict[str, Any]:
    """Pick today's settings out of a config, by dotted key."""
    flat = {}
    for key in (*OPTIONAL_SECTIONS, *SETTINGS):
        value: Any = nested
        for name in key.split("."):
            value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
        if key in OPTIONAL_SECTIONS:
            if isinstance(value, dict):
                flat[key] = True
        elif value is not _ABSENT:
            flat[key] = value
    return flat


def _completed(written: dict[str, Any], model_config: dict[str, Any] | None) -> RunSettings:
    """Add the old defaults to the settings that a run or a command has."""
    sections = {section: True for section in OPTIONAL_SECTIONS if written.get(section)}
    values: dict[str, Any] = dict(sections)
    given = set(sections)
    for key, setting in SETTINGS.items():
        section = key.rpartition(".")[0]
        if section in OPTIONAL_SECTIONS and section not in sections:
            continue
        default = _OLD_DEFAULTS.get(key, setting.default if setting.free else None)
        default = json.loads(json.dumps(default))
        values[key] = storable(key, written.get(key, default), {})
        if values[key] != default:
            given.add(key)
    _spell_out_old_nulls(values, model_config)
    return RunSettings(values, frozenset(given), _OLD_VERSION)


def _spell_out_old_nulls(values: dict[str, Any], model_config: dict[str, Any] | None) -> None:
    """Replace each null that means something else today by the value that it stood for."""
    if values["trainer.max_steps"] is None and values["trainer.max_epochs"] is None:
        values["trainer.max_epochs"] = 1

    length = values["data.seq_length"] or values["model.encoder_seq_length"]
    if length is None and model_config:
        length = min(_longest_input(model_config), _OLD_LONGEST_EXAMPLE)
        values["data.seq_length"] = length

    for method in ("dpo", "orpo"):
        key = f"{_ALIGNMENT}.{method}.max_prompt_length"
        if key in values and values[key] is None and length:
            values[key] = length // 2

    key = f"{_ALIGNMENT}.peft.modules_to_save"
    if key in values and values[key] is None:
        values[key] = []


def _longest_input(model_config: dict[str, Any]) -> int:
    try:
        return Architecture(model_config, checked=False).longest_input
    except UserError:  # a family of the user's own, which this command has not named
        return model_config.get("max_position_embeddings", _OLD_LONGEST_EXAMPLE)
