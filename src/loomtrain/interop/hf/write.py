"""Writing a Hugging Face folder's files, a tensor at a time."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loomtrain.checkpoint.tensors import raw_bytes
from loomtrain.errors import UserError
from loomtrain.interop.hf.names import ReadParameter, hf_tensor_layout
from loomtrain.interop.hf.shared_folder import Write
from loomtrain.models import Model
from loomtrain.specs.families.keys import exported
from loomtrain.utils.arithmetic import round_up
from loomtrain.utils.files import sync

SHARD_BYTES = 5 * 10**9
LARGEST_FLOAT16 = torch.finfo(torch.float16).max


class _FileType(NamedTuple):
    dtype: torch.dtype
    code: str  # as safetensors names it


_FILE_TYPES = {
    "float32": _FileType(torch.float32, "F32"),
    "bfloat16": _FileType(torch.bfloat16, "BF16"),
    "float16": _FileType(torch.float16, "F16"),
}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is made only when it is written."""

    shape: tuple[int, ...]
    make: Callable[[], Tensor]

    def size_in_bytes(self, dtype: str) -> int:
        return math.prod(self.shape) * _FILE_TYPES[dtype].dtype.itemsize


def model_writes(model: Model, read: ReadParameter, dtype: str, shard_bytes: int) -> list[Write]:
    """Return a write for each file of a meta model's weights, and one for its config.json."""
    read = lru_cache(maxsize=1)(read)  # the experts' tensors are consecutive parts of one parameter

    shards: list[dict[str, LazyTensor]] = [{}]
    bytes_in_shard = 0
    total_bytes = 0
    for hf_name, hf_tensor in hf_tensor_layout(model).items():
        tensor = LazyTensor(hf_tensor.shape, partial(hf_tensor.make, read))
        size = tensor.size_in_bytes(dtype)
        if bytes_in_shard > 0 and bytes_in_shard + size > shard_bytes:
            shards.append({})
            bytes_in_shard = 0
        bytes_in_shard += size
        total_bytes += size

        # An untied masked-LM head has its bias under two names.
        _, *other_names = model.architecture.hugging_face_names(hf_tensor.parts[0].name)
        for name in (hf_name, *other_names):
            shards[-1][name] = tensor

    config = json_bytes(model_config(model, dtype))
    return [*_shard_writes(shards, dtype, total_bytes), partial(write_file, "config.json", config)]


def _shard_writes(shards: list[dict[str, LazyTensor]], dtype: str, total_bytes: int) -> list[Write]:
    """Return a write for each shard, and where there are several, one for their index."""
    if len(shards) == 1:
        return [partial(write_safetensors, "model.safetensors", shards[0], dtype)]

    writes: list[Write] = []
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        writes.append(partial(write_safetensors, file_name, shard, dtype))
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    writes.append(partial(write_file, "model.safetensors.index.json", json_bytes(index)))
    return writes


def model_config(model: Model, dtype: str) -> dict[str, Any]:
    """Return the content of a model's config.json."""
    family = model.architecture.family
    return {
        **exported(model.architecture.hf, family),
        "architectures": [family.class_name(model.head_kind)],
        "dtype": dtype,
    }


def json_bytes(content: object) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def write_file(name: str, content: bytes, folder: Path) -> None:
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    sync(path)


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        write_file(name, content, folder)


def write_safetensors(
    file_name: str, tensors: dict[str, LazyTensor], dtype: str, folder: Path
) -> None:
    """Write a safetensors file. The library's writer would want all tensors in memory at once."""
    path = folder / file_name
    with path.open("wb") as file:
        file.write(_safetensors_header(tensors, dtype))
        for name, tensor in tensors.items():
            file.write(raw_bytes(_converted(name, tensor.make(), dtype)))
    sync(path)


def _converted(name: str, values: Tensor, dtype: str) -> Tensor:
    converted = values.to(_FILE_TYPES[dtype].dtype)
    if dtype == "float16" and converted.isinf().any():  # the other types have float32's range
        raise UserError(
            f"{name} has a value of {values.abs().max():,.6g}, and float16 ends at "
            f"{LARGEST_FLOAT16:,.0f}. Export with --dtype bfloat16 or float32."
        )
    return converted


def _safetensors_header(tensors: dict[str, LazyTensor], dtype: str) -> bytes:
    """Return what precedes the values: a length in 8 bytes, and that many bytes of JSON."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        stop = start + tensor.size_in_bytes(dtype)
        header[name] = {
            "dtype": _FILE_TYPES[dtype].code,
            "shape": tensor.shape,
            "data_offsets": [start, stop],
        }
        start = stop
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), 8))  # so that the values are aligned
    return len(text).to_bytes(8, "little") + text
