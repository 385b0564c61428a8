"""The lines of metrics.jsonl and starts.jsonl, and what a restart does to them."""

import json
import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

Record = dict[str, Any]  # one line


@dataclass(frozen=True)
class Restart:
    """A line of starts.jsonl for a start after a failure, or after the nodes changed."""

    time: str
    layout: str
    step: int  # after which it resumed
    steps_lost: int
    seconds: float  # without training, plus those of the steps that are done again


def read_records(path: Path, key: str) -> list[Record]:
    """Return the lines that have that key. A missing file has none."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except ValueError:  # it was cut short by a kill
            continue
        if isinstance(record, dict) and key in record:
            records.append(record)
    return records


def is_validation(record: Record) -> bool:
    return "val_samples" in record


def survives_restart(record: Record, step: int, validated: bool) -> bool:
    """Return whether a line of metrics.jsonl stays when the run resumes after `step`."""
    if record["global_step"] == step and is_validation(record):
        return validated  # otherwise this validation runs again
    return record["global_step"] <= step


def work_lost(records: list[Record], step: int) -> tuple[int, float]:
    """Return how many steps a resume after `step` repeats, and the seconds that they took."""
    seconds_by_step = {}
    for record in records:
        if record["global_step"] > step and not is_validation(record):
            seconds_by_step[record["global_step"]] = record.get("step_seconds") or 0

    # Not every step is logged, so a logged one stands for all since the one before.
    logged = [step, *seconds_by_step]
    seconds = 0.0
    for earlier, later in pairwise(logged):
        seconds += (later - earlier) * seconds_by_step[later]
    return logged[-1] - step, seconds


def finite(value: Any) -> Any:
    """Replace each NaN and infinity in a value with None, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
