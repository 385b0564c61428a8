"""The runs that releases made, put back as if they had been made in a test's own folder.

tests/fixtures/make_runs.py describes them. A run records absolute paths, and its folder's name and
its checksums depend on those. This file works them out as the releases did, and must not import
loomtrain, which may do it otherwise today.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import xxhash

RELEASED = Path(__file__).parents[1] / "fixtures/released"
NAMES = sorted(str(path.parent.relative_to(RELEASED)) for path in RELEASED.glob("*/*/run.json"))
_TEXT_SUFFIXES = {".json", ".jsonl", ".yaml", ".txt", ".html", ".md", ".log"}


@dataclass(frozen=True)
class StoredRun:
    words: list[str]  # what follows `loomtrain train`
    directory: Path
    stopped_after: int | None  # None if the run had finished
    unbroken_metrics: list[
        dict
    ]  # the lines of metrics.jsonl when nothing stopped the run, without timings
    unbroken_weights: Path  # the model.safetensors that it then exported
    evaluate_with: list[str]  # the overrides that name validation data, if the run has none
    scores: dict  # what the release's `evaluate` gave for the run as it is stored
    probe: list[int]
    logits: list[
        float
    ]  # of the release's `export` of the run as it is stored, on the tokens `probe`


def restore(name, workspace="."):
    """Copy the run `name`, such as "068a2fe/classifier", and its inputs into `workspace`.

    Its command works there.
    """
    source = RELEASED / name
    workspace = Path(workspace).resolve()
    record = json.loads((source / "run.json").read_text())
    shutil.copytree(RELEASED / "inputs", workspace, dirs_exist_ok=True)

    old_directory = Path(record["workspace"], record["run_dir"])
    directory = workspace / record["run_dir"]
    state_file = next(source.rglob("state.json"))
    old_settings = json.dumps(json.loads(state_file.read_text())["trains"], sort_keys=True)
    if directory.name == _fingerprint(old_settings):  # otherwise the command names the folder
        directory = directory.with_name(
            _fingerprint(old_settings.replace(record["workspace"], str(workspace)))
        )

    moves = {str(old_directory): str(directory), record["workspace"]: str(workspace)}
    _copy_with_new_paths(source / "run", directory, moves)
    if record["checkpoint_dir"]:
        _copy_with_new_paths(source / "checkpoints", workspace / record["checkpoint_dir"], moves)

    return StoredRun(
        words=record["words"],
        directory=directory,
        stopped_after=record["stopped_after"],
        unbroken_metrics=record["unbroken_metrics"],
        unbroken_weights=source / "model.safetensors",
        evaluate_with=record["evaluate_with"],
        scores=record["scores"],
        probe=record["probe"],
        logits=record["logits"],
    )


def _fingerprint(settings_as_json):
    return hashlib.sha256(settings_as_json.encode()).hexdigest()[:8]


def _copy_with_new_paths(source, target, moves):
    shutil.copytree(source, target)
    rewritten = []
    for path in target.rglob("*"):
        if path.suffix in _TEXT_SUFFIXES:
            before = after = path.read_bytes()
            for old, new in moves.items():
                after = after.replace(old.encode(), new.encode())
            if after != before:
                path.write_bytes(after)
                rewritten.append(path)
    for path in rewritten:
        if path.with_name("manifest.json").exists():
            update_manifest(path)


def update_manifest(changed_file):
    path = changed_file.with_name("manifest.json")
    manifest = json.loads(path.read_text())
    content = changed_file.read_bytes()
    manifest["files"][changed_file.name] = {
        "bytes": len(content),
        "xxh3_128": xxhash.xxh3_128_hexdigest(content),
    }
    if manifest.pop("checksum", None):  # format 1 has none
        manifest["checksum"] = xxhash.xxh3_128_hexdigest(
            json.dumps(manifest, sort_keys=True).encode()
        )
    path.write_text(json.dumps(manifest))
