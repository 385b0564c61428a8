"""`train -m`: each combination of the overrides' values in turn, and a table that compares them."""

import re
import signal
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from loomtrain import console
from loomtrain.config import Config
from loomtrain.config.identity import fingerprint
from loomtrain.config.load import load_checked
from loomtrain.errors import FAILED, INTERRUPTED, Interrupted, RunError, UserError
from loomtrain.files import digest
from loomtrain.launch.apart import Apart
from loomtrain.launch.place import Place, origin
from loomtrain.stop import SIGNALS, handlers_restored

_MOST_RUNS = 1000
_COMPARED = {
    "global_step": "step",
    "reduced_train_loss": "loss",
    "val_loss": "val_loss",
    "val_perplexity": "val_perplexity",
    "val_accuracy": "val_accuracy",
    "val_f1": "val_f1",
    "val_reward_accuracy": "val_reward_accuracy",
}


def sweep(
    name: str, overrides: list[str], check: Callable[[Config], Iterable[str]], train: Callable[[Config], Any]
) -> int:
    if isinstance(here := origin(), Place) or here.count > 1:
        raise UserError(f"A sweep needs one process, and {here.launcher} started several. Submit a job for each value.")
    choices = [_choices(override) for override in overrides]
    if prod(map(len, choices)) > _MOST_RUNS:
        raise UserError(f"This sweep has more than {_MOST_RUNS:,} combinations. Split it.")
    runs: dict[str, Config | UserError] = {}
    for words in product(*choices):
        title = " ".join(word for word, among in zip(words, choices, strict=True) if len(among) > 1) or name
        try:
            runs[title] = _in_own_directory(load_checked(name, words, check), title)
        except UserError as error:
            runs[title] = error
    if all(isinstance(run, UserError) for run in runs.values()):
        raise UserError(str(next(iter(runs.values()))))

    summaries: dict[str, dict[str, Any]] = {}
    for number, (title, run) in enumerate(runs.items(), 1):
        console.say(f"\nRun {number} of {len(runs)}: {title}")
        summaries[title], signalled = _outcome(run, train)
        if signalled:
            break
    console.say(f"\n{_table(summaries)}")
    statuses = {summary["status"] for summary in summaries.values()}
    return INTERRUPTED if signalled or "interrupted" in statuses else FAILED if "failed" in statuses else 0


def _choices(override: str) -> list[str]:
    key, _, text = override.partition("=")
    try:
        parsed = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return [override]  # a path or a template, which is taken as typed
    if not parsed.is_sweep_override():
        return [override]
    if not (parsed.is_choice_sweep() or parsed.is_range_sweep()):
        raise UserError(f"{override} cannot be swept. List the values with commas, or write range(START,STOP).")
    return [f"{key}={value}" for value in islice(parsed.sweep_string_iterator(), _MOST_RUNS + 1)]


def _in_own_directory(config: Config, title: str) -> Config:
    """The fingerprint alone would not do: it is the same for another layout or length."""
    manager = config.exp_manager
    readable = re.sub(r"[^\w.]+", "-", re.sub(r"[\w.]+\.(?=\w+=)", "", title))[:64].strip("-.")
    folder = f"{readable}-{digest([title, fingerprint(config)])[:8]}"
    root = Path(manager.explicit_log_dir or Path(manager.exp_dir or "runs", manager.name or config.name))
    checkpoints = manager.checkpoint_dir and f"{manager.checkpoint_dir.rstrip('/')}/{folder}"
    return replace(
        config, exp_manager=replace(manager, explicit_log_dir=str(root.absolute() / folder), checkpoint_dir=checkpoints)
    )


def _outcome(run: Config | UserError, train: Callable[[Config], Any]) -> tuple[dict[str, Any], bool]:
    """The run's summary, and whether the sweep was asked to stop."""
    if isinstance(run, UserError):
        console.say(str(run))
        return {"status": "failed"}, False
    apart, signals = Apart(train, run), []

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        apart.process.terminate()

    with handlers_restored():
        for number in SIGNALS:
            signal.signal(number, pass_on)
        try:
            summary = apart.result()
        except (UserError, RunError, Interrupted) as error:
            console.say(str(error))
            summary = {"status": "interrupted" if signals else "failed"}
    return summary | {"directory": Path(run.exp_manager.explicit_log_dir or "").name}, bool(signals)


def _table(summaries: dict[str, dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)

    keys = ["status", *(key for key in _COMPARED if any(key in each for each in summaries.values())), "directory"]
    rows = [[title, *(shown(summary.get(key)) for key in keys)] for title, summary in summaries.items()]
    return console.table([["run", *(_COMPARED.get(key, key) for key in keys)], *rows])
