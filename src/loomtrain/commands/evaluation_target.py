"""What the words after `evaluate` mean: which weights are scored, and with which settings.

A run, a checkpoint or the config.yaml in one means those weights, even where an override changes
the fingerprint. Any other config means the run that `train` would find for it.

A folder may be a stranger's, so its settings may name no code or URL. A config.yaml may, since the
user has named that file.
"""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loomtrain.checkpoint.meta import Saved, read_meta
from loomtrain.commands import checks
from loomtrain.commands.evaluate import problems
from loomtrain.config import Config
from loomtrain.config.compose import exists, find
from loomtrain.config.interpolation import literal
from loomtrain.config.overrides import Described, parse_request
from loomtrain.config.parse import with_values
from loomtrain.config.request import ConfigRequest, Override
from loomtrain.config.run_settings import SOURCE
from loomtrain.config.settings import SETTINGS
from loomtrain.config.values import to_plain
from loomtrain.errors import UserError, refuse
from loomtrain.resolve.effects import accounting_for
from loomtrain.resolve.load import load_request
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.sources import tokenizer_source_of, train_sources_of
from loomtrain.run.directory import RunDirectory
from loomtrain.run.lookup import continuing, going_on_from
from loomtrain.run.stored import checkpoints_of, find_checkpoint, run_around, settings_in
from loomtrain.run.untrusted import config_to_score
from loomtrain.utils.globs import expand

_FOLDERS = (Kind.RUN, Kind.CHECKPOINT, Kind.CHECKPOINTS, Kind.REMOTE)
_RUN_DIR = "exp_manager.explicit_log_dir"
_CHECKPOINT_DIR = "exp_manager.checkpoint_dir"
_VAL_DIR = "data.val_dir"


@dataclass(frozen=True)
class Evaluation:
    config: Config
    checkpoint: str | None = None  # to score, in place of what the config's run directory has


def evaluation_of(target: Config | Described, overrides: Sequence[str]) -> Evaluation:
    """Load and check the config with which `target` is scored."""
    evaluation = _of_any(target, overrides)
    config = evaluation.config
    scored = evaluation.checkpoint or _place_of_weights(config)
    config = _with_trained_tokenizer(replace(config, scored=scored), run_around(scored))
    return replace(evaluation, config=config)


def _place_of_weights(config: Config) -> str:
    """Return the config's run, unless it names a checkpoint that this run did not begin from."""
    run_dir = RunDirectory(config).path
    named = config.exp_manager.resume_from_checkpoint
    stored = settings_in(run_dir)
    if named and stored and stored.values[SOURCE] != named:
        return named
    return str(run_dir)


def _with_trained_tokenizer(config: Config, run_dir: Path | None) -> Config:
    """Take the tokenizer from a run's model, if it was trained on data that is not there."""
    tokenizer = config.data.tokenizer
    is_named = tokenizer_source_of(config) or tokenizer.vocab_file
    if is_named or config.data.train_dir or not tokenizer.vocab_size:
        return config
    if run_dir is None or not (run_dir / "model").is_dir():
        return config
    config = with_values(config, {"data.tokenizer.type": str(run_dir / "model")})
    return accounting_for(config, ["data.tokenizer.vocab_size"])


def _of_any(target: Config | Described, overrides: Sequence[str]) -> Evaluation:
    if isinstance(target, Config):
        return _of_loaded_config(target, overrides)
    request = parse_request(target, overrides)
    name = request.described
    if not isinstance(name, str):
        return _of_config(request)

    is_config = exists(name)
    if not is_config and locate(name) in _FOLDERS:
        return _of_folder(name, request)
    if not is_config and locate(name) is Kind.MODEL:
        raise UserError(f"{name} is an exported model. {_way_to_score_model(name)}")
    if not is_config and Path(name, "config.yaml").is_file():
        raise UserError(
            f"{name} is neither a run nor a checkpoint. "
            f"Name one, or the file {Path(name, 'config.yaml')}."
        )
    return _of_file(find(name), request)


def _way_to_score_model(folder: str) -> str:
    run_dir = run_around(folder)
    if run_dir and Path(folder).name == "model":
        return f"To score it, name its run: loomtrain evaluate {shlex.quote(str(run_dir))}"
    return (
        f"To score it, name a config for its task, and add model.pretrained={shlex.quote(folder)}"
    )


def _of_loaded_config(config: Config, overrides: Sequence[str]) -> Evaluation:
    if overrides:
        return _of_config(parse_request(literal(to_plain(config)), overrides))
    config = continuing(config, remote=True)
    refuse(problems(config))
    return Evaluation(config)


def _of_file(file: Path, request: ConfigRequest) -> Evaluation:
    names_other_weights = bool(request.keys & {"model", "model.pretrained", SOURCE})
    if file.name != "config.yaml" or names_other_weights:
        return _of_config(request)
    kind = locate(file.parent)
    if kind is Kind.CHECKPOINT:
        return _of_checkpoint(_find_saved(str(file.parent)), request)
    if kind is Kind.RUN:
        return _of_run(file.parent, request)
    return _of_config(request)


def _of_folder(name: str, request: ConfigRequest) -> Evaluation:
    clashes = sorted(request.keys & {"model", _RUN_DIR, SOURCE})
    if clashes:
        raise UserError(
            f"{name} and {clashes[0]} both say which weights to score. Leave out the second."
        )

    source = name if "://" in name else str(Path(name).resolve())
    stored = settings_in(Path(source))
    if stored:
        if _CHECKPOINT_DIR not in request.keys:
            checkpoints_of(Path(source), stored)  # refuses a URL
        values = config_to_score(stored, source, request.keys)
        evaluation = _of_run(Path(source), replace(request, described=values))
    else:
        saved = _find_saved(source)
        values = config_to_score(saved.meta.settings, source, request.keys)
        evaluation = _of_checkpoint(saved, replace(request, described=values))

    # Stored settings spell out every key, and the user has been told which have no effect.
    config = accounting_for(evaluation.config, SETTINGS.keys() - request.keys)
    return replace(evaluation, config=replace(config, notices=()))


def _of_run(run_dir: Path, request: ConfigRequest) -> Evaluation:
    def adjust(config: Config) -> Config:
        if _RUN_DIR not in request.keys:
            config = with_values(config, {_RUN_DIR: str(run_dir)})
        return _scoring_all_named_data(continuing(config, remote=True), request)

    return Evaluation(load_request(request, problems, adjust))


def _of_checkpoint(saved: Saved, request: ConfigRequest) -> Evaluation:
    def adjust(config: Config) -> Config:
        return _scoring_all_named_data(going_on_from(config, saved.meta), request)

    return Evaluation(load_request(request, problems, adjust), saved.folder.url)


def _of_config(request: ConfigRequest) -> Evaluation:
    def adjust(config: Config) -> Config:
        config = continuing(config, remote=True)
        if not settings_in(RunDirectory(config).path):
            run_dir = _run_without_val_dir(request)
            if run_dir:
                config = continuing(replace(config, found_in=str(run_dir)), remote=True)
        return _scoring_all_named_data(config, request)

    config = load_request(request, problems, adjust)
    if RunDirectory(config).names_own_checkpoint:
        return Evaluation(config, config.exp_manager.resume_from_checkpoint)
    return Evaluation(config)


def _run_without_val_dir(request: ConfigRequest) -> Path | None:
    """Find the run that the request began before it named the data to score.

    If that run held out a part of its data, it trained something else than one with a
    `data.val_dir` would, and so has another fingerprint.
    """
    others = tuple(override for override in request.overrides if not _sets_val_dir(override))
    if others == request.overrides:
        return None
    config = load_request(replace(request, overrides=others), checks.of_nothing, continuing)
    run_dir = RunDirectory(config).path
    return run_dir if settings_in(run_dir) else None


def _sets_val_dir(override: Override) -> bool:
    return override.key.startswith(_VAL_DIR) and not override.removes


def _find_saved(source: str) -> Saved:
    folder = find_checkpoint(source, prefer_exported=True)
    return Saved(folder, read_meta(folder))


def _scoring_all_named_data(config: Config, request: ConfigRequest) -> Config:
    """Lift the limits that the run had for its own validation, if an override names other data.

    Scoring `data.val_dir` needs no training data, so it may have moved.
    """
    keys = request.keys
    if config.data.val_dir and "data.train_dir" not in keys and _lacks_training_data(config):
        config = with_values(config, {"data.train_dir": None})  # as with someone else's run
    names_data = any(key == "data" or key.startswith(_VAL_DIR) for key in keys)
    if not names_data:
        return config

    lifted: dict[str, Any] = {"trainer.limit_val_batches": 1.0, "data.score_trained_rows": False}
    values = {key: value for key, value in lifted.items() if key not in keys}
    # The named data takes the place of the held-out rows, as the user has meant it to.
    config = accounting_for(with_values(config, values), {*values, "data.val_fraction"} - keys)
    return replace(config, limits_validation_rows="data.dev_choose_samples" in keys)


def _lacks_training_data(config: Config) -> bool:
    for location, _ in train_sources_of(config):
        if not Path(location).is_absolute() or os.path.lexists(location):
            continue
        if not expand(location):
            return True
    return False
