"""Files of a model, from a folder or from the Hugging Face Hub."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from loomtrain.errors import UserError
from loomtrain.utils.files import digest, file_digest
from loomtrain.utils.hub_client import fetch, known_file_names, snapshot_of
from loomtrain.utils.repositories import NO_COMMITS, Commits, Repository, Snapshot

ModelSource = Path | Snapshot

# In the order in which `transformers` looks for them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def model_source(name: str, commits: Commits = NO_COMMITS) -> ModelSource:
    """Return what the name of a model or a tokenizer stands for.

    One on the Hub is resolved now, unless `commits` has it. So call this once, and pass it on.
    """
    repository = repository_named(name)
    return snapshot_of(repository, commits) if repository else Path(name)


def repository_named(name: str) -> Repository | None:
    """Return the repository that a name stands for, or None if it is a path."""
    if Path(name).is_absolute() or Path(name).exists():
        return None
    return Repository.parse(name)


def model_file(source: ModelSource, name: str) -> Path | None:
    """Return a model's file, or None if it has none of that name."""
    if isinstance(source, Snapshot):
        return fetch(source, name)
    path = Path(source, name)
    return path if path.is_file() else None


def model_files(source: ModelSource, *patterns: str) -> list[Path]:
    """Return a model's files that match some patterns, in which `*` does not stand for a slash.

    Without the Hub, one that the cache knows nothing of is left out. So ask `model_file` for any
    file whose absence would change a result in silence.
    """
    if not isinstance(source, Snapshot):
        matches = [path for pattern in patterns for path in sorted(Path(source).glob(pattern))]
        return [path for path in matches if path.is_file()]
    paths = []
    for name in known_file_names(source):
        if any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns):
            paths.append(fetch(source, name))
    return [path for path in paths if path]


def whole_model(source: ModelSource) -> Path:
    """Return a folder from which `transformers` can load the model, without asking the Hub."""
    if not isinstance(source, Snapshot):
        return source
    weight_files(source)
    config = fetch(source, "config.json")
    if config is None:
        raise UserError(f"{source} has no config.json. Name a model that has one.")
    class_names = read_json(config).get("architectures") or []
    if any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in class_names):
        fetch(source, "generation_config.json")  # which `transformers` caches only for these
    return config.parent


def refuse_adapter(source: ModelSource) -> None:
    """Refuse a PEFT adapter. `transformers` would apply it, and we would train without it."""
    adapter_configs = model_files(source, "adapter_config.json")
    if not adapter_configs:
        return
    adapter = adapter_configs[0].parent
    is_our_export = (adapter / "model_config.json").is_file()
    for merged in (adapter.parent / "model", adapter.parent):
        if is_our_export and (merged / "config.json").is_file():
            raise UserError(
                f"{source} is a PEFT adapter. Name the model that it is merged into, {merged}."
            )
    raise UserError(
        f"{source} holds a PEFT adapter (adapter_config.json). Load it with PEFT, call "
        "merge_and_unload().save_pretrained(NEW), and name NEW."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} cannot be read as JSON ({error}). Correct it, or copy it again."
        ) from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no JSON object. Correct it, or copy it again.")
    return content


def weight_files(source: ModelSource) -> dict[Path, list[str]]:
    """Return the files that `transformers` would load, with the tensors that an index lists."""
    refuse_adapter(source)
    path = _weights_or_index(source)
    if path.suffix != ".json":
        return {path: []}

    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(
            f"{path} has no weight_map, which gives each tensor's file. {_how_to_fetch(source)}"
        )
    tensors_by_file: dict[str, list[str]] = {}
    for tensor, name in weight_map.items():
        _require_inside_folder(name, named_in=path)
        tensors_by_file.setdefault(name, []).append(tensor)

    files = {}
    for name in sorted(tensors_by_file):
        shard = model_file(source, name)
        if shard is None:
            raise UserError(
                f"model.pretrained={source} lacks {name}, which its index names. "
                f"{_how_to_fetch(source)}"
            )
        files[shard] = tensors_by_file[name]
    return files


def has_weights(folder: Path, weights_digest: str) -> bool:
    """Tell whether a folder's weights are those whose hash a checkpoint has stored."""
    try:
        return digest([file_digest(path) for path in weight_files(folder)]) == weights_digest
    except UserError:
        return False


def _weights_or_index(source: ModelSource) -> Path:
    candidates: tuple[str, ...] = _WEIGHT_FILES
    config_path = model_file(source, "config.json")
    if config_path:
        named = read_json(config_path).get("transformers_weights")
        if named:
            _require_inside_folder(named, named_in=config_path)
            candidates = (named,)

    for name in candidates:
        path = model_file(source, name)
        if path:
            return path
    raise UserError(
        f"model.pretrained={source} has no weights ({' or '.join(candidates)}). "
        f"{_how_to_fetch(source)}"
    )


def _require_inside_folder(name: Any, named_in: Path) -> None:
    if not isinstance(name, str) or name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise UserError(
            f"{named_in} names {name!r}, which is not a file of its folder. "
            "Correct it, or copy it again."
        )


def _how_to_fetch(source: ModelSource) -> str:
    if isinstance(source, Snapshot):
        return f"That is so at its commit {source.commit}. Name another, as NAME@REVISION."
    return "Copy the model again, or start from random weights with model.model_config."
