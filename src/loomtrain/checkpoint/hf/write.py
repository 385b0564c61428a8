"""Writing a Hugging Face folder's files, a tensor at a time."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loomtrain.checkpoint.tensors import raw_bytes
from loomtrain.models import Model

SHARD_BYTES = 5 * 10**9
_DTYPES = {"float32": (torch.float32, "F32"), "bfloat16": (torch.bfloat16, "BF16")}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is made only when it is written."""

    shape: torch.Size
    make: Callable[[], Tensor]


def write_model(folder: Path, model: Model, make: Callable[[str], Tensor], dtype: str, shard_bytes: int) -> None:
    """The config and weights of a meta model, whose parameters `make` gives by name."""
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = total = 0
    for name, parameter in model.named_parameters():
        size = parameter.numel() * _DTYPES[dtype][0].itemsize
        if filled and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        tensor = LazyTensor(parameter.shape, partial(make, name))
        shards[-1] |= dict.fromkeys(model.architecture.hugging_face_names(name), tensor)
        filled, total = filled + size, total + size

    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for file, shard in zip(files, shards, strict=True):
        write_safetensors(folder / (file if len(shards) > 1 else "model.safetensors"), shard, dtype)
    if len(shards) > 1:
        weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)
    stale = ("torch_dtype", "transformers_version", "_name_or_path", "problem_type", "num_labels")
    config = {key: value for key, value in model.architecture.hf.items() if key not in stale}
    hf_class = model.architecture.family.classes[model.head_kind]
    write_json(folder / "config.json", config | {"architectures": [hf_class], "dtype": dtype})


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def write_safetensors(path: Path, tensors: dict[str, LazyTensor], dtype: str) -> None:
    """The library's writer wants all of a file's tensors in memory at once."""
    kind, code = _DTYPES[dtype]
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.shape.numel() * kind.itemsize
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors.values():
            file.write(raw_bytes(tensor.make().to(kind)))
