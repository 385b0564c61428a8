"""A checkpoint to a Hugging Face folder, in one process and a tensor at a time."""

import json
from pathlib import Path
from typing import Any

import torch

from loomtrain import models
from loomtrain.architecture import from_hugging_face
from loomtrain.checkpoint.snapshot import WEIGHTS, Checkpoint
from loomtrain.checkpoint.tensors import raw_bytes
from loomtrain.files import whole_folder

_SHARD_BYTES = 5 * 10**9
_DTYPES = {"float32": (torch.float32, "F32"), "bfloat16": (torch.bfloat16, "BF16")}


def export(checkpoint: Checkpoint, out: Path, dtype: str | None = None, shard_bytes: int = _SHARD_BYTES) -> None:
    """`dtype` defaults to the one that the run computed in."""
    described = checkpoint.state["model"]
    dtype = dtype or described["dtype"]
    model = models.create(from_hugging_face(described["config"]), described["classifies"])
    shards: list[dict[str, str]] = [{}]  # Hugging Face's names to ours
    filled = total = 0
    for name, parameter in model.named_parameters():
        size = parameter.numel() * _DTYPES[dtype][0].itemsize
        if filled and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1] |= dict.fromkeys(model.hugging_face_names(name), WEIGHTS + name)
        filled, total = filled + size, total + size

    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with whole_folder(out) as folder:
        for file, shard in zip(files, shards, strict=True):
            _write_safetensors(folder / (file if len(shards) > 1 else "model.safetensors"), shard, checkpoint, dtype)
        if len(shards) > 1:
            places = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
            _write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places}
            )
        _write_json(folder / "config.json", _config(model, dtype))
        for name, content in checkpoint.tokenizer_files().items():
            (folder / name).write_bytes(content)


def _config(model: models.Model, dtype: str) -> dict[str, Any]:
    stale = ("torch_dtype", "transformers_version", "_name_or_path", "problem_type", "num_labels")
    config = {key: value for key, value in model.architecture.hf.items() if key not in stale}
    return config | {"architectures": [model.hugging_face_class()], "dtype": dtype}


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _write_safetensors(path: Path, names: dict[str, str], checkpoint: Checkpoint, dtype: str) -> None:
    """The library's writer wants all of a file's tensors in memory at once."""
    kind, code = _DTYPES[dtype]
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for theirs, ours in names.items():
        shape = checkpoint.tensors.shape(ours)
        start, end = end, end + torch.Size(shape).numel() * kind.itemsize
        header[theirs] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for ours in names.values():
            file.write(raw_bytes(checkpoint.tensors.whole(ours).to(kind)))
