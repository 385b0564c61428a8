"""The commands, from Python: values in, values out. The work is done in `commands/`.

Each runs in a process of its own, so the caller may have threads or a device in use. All raise
UserError for a mistake in the config or the data, and RunError when the work fails.
"""

import os
import pickle
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from loomtrain.commands import checks, from_script
from loomtrain.commands import evaluate as evaluate_command
from loomtrain.commands import export as export_command
from loomtrain.commands import plan as plan_command
from loomtrain.commands import predict as predict_command
from loomtrain.commands import train as train_command
from loomtrain.commands.evaluation_target import evaluation_of
from loomtrain.config import Config
from loomtrain.config.overrides import Described
from loomtrain.errors import refuse
from loomtrain.resolve.load import DEFAULT, load_checked
from loomtrain.run.lookup import continuing

Location = str | os.PathLike[str]


def load_config(name_or_path: Described = DEFAULT, overrides: Sequence[str] = ()) -> Config:
    """Load a recipe's name, a YAML file or a mapping, with `key=value` overrides, and check it.

    If its run has begun, the keys that it does not set have the values that the run began with.
    """
    return load_checked(name_or_path, overrides, checks.of_settings, continuing)


def train(config: Config | Described, callbacks: Iterable[Any] = ()) -> dict[str, Any]:
    """Train as `loomtrain train` does, and return what summary.json holds.

    Each rank runs a copy of the Lightning `callbacks`. Afterwards they have the first rank's plain
    attributes.
    """
    if not isinstance(config, Config):
        config = load_config(config)
    config = continuing(config, remote=True)
    callbacks = list(callbacks)
    if callbacks:
        config = train_command.with_whole_weights(config)
    refuse(train_command.problems(config))

    copies = from_script.pickled(callbacks) if callbacks else None
    summary = from_script.call_on_ranks(partial(train_command.train, callbacks=copies), config)
    recorded = summary.pop("callbacks", ())  # a node that only stood by has none
    for callback, attributes in zip(callbacks, recorded, strict=False):
        vars(callback).update(pickle.loads(attributes))
    return summary


def evaluate(run: Config | Described, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Score a run directory, a checkpoint or a config. The keys are those of metrics.jsonl."""
    evaluation = evaluation_of(run, overrides)
    command = partial(evaluate_command.evaluate, checkpoint=evaluation.checkpoint)
    scores = from_script.call_on_ranks(command, evaluation.config)
    if not scores:
        raise KeyboardInterrupt
    return scores


def predict(
    source: Location,
    data: Location | Iterable[Any],
    out: Location | None = None,
    overrides: Sequence[str] = (),
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    prompt_form: str | None = None,
) -> Any:
    """Predict for a file, a DataFrame, a Dataset, or a list of texts, pairs or dicts.

    Return a dict for each row, with its prediction. With `out`, write them there and return that
    path.
    """
    from loomtrain.inference.given_rows import plain_items  # which loads numpy

    rows = os.fspath(data) if isinstance(data, str | os.PathLike) else plain_items(data)
    source = os.fspath(source)
    overrides = list(overrides)
    generation = predict_command.Generation(max_new_tokens, temperature, prompt_form)
    if out:
        return from_script.call_in_subprocess(
            partial(predict_command.predict_to_file, source, rows, Path(out), overrides, generation)
        )
    return from_script.call_in_subprocess(
        partial(predict_command.predict, source, rows, overrides, generation)
    )


def export(
    source: Location,
    out: Location,
    dtype: str | None = None,
    config: Location | None = None,
    family: str | None = None,
    nxdt_written_by: str | None = None,
) -> Path:
    """Convert a run or a checkpoint into a Hugging Face folder, and return that folder."""
    description = os.fspath(config) if config else None
    arguments = (os.fspath(source), Path(out), dtype, description, family, nxdt_written_by)
    return from_script.call_in_subprocess(partial(export_command.export, *arguments))


def plan(config: Config | Described, hardware: str | None = None) -> dict[str, Any]:
    """Return what `loomtrain plan --json` prints."""
    if not isinstance(config, Config):
        config = load_checked(config, (), checks.of_nothing, continuing)
    command = partial(plan_command.plan_as_json, hardware=hardware)
    return from_script.call_with_script(command, config)
