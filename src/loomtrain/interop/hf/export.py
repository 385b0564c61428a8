"""A checkpoint to a Hugging Face folder, and its LoRA adapter to PEFT's form."""

from functools import partial
from pathlib import Path

from torch import Tensor

from loomtrain import models
from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.collectives.group import ALONE, Group
from loomtrain.interop.hf.adapter import adapter_writes
from loomtrain.interop.hf.card import model_card
from loomtrain.interop.hf.dtype import choose_dtype
from loomtrain.interop.hf.head_units import in_users_units
from loomtrain.interop.hf.input_settings import INPUT_SETTINGS, input_settings
from loomtrain.interop.hf.shared_folder import Write, write_together
from loomtrain.interop.hf.tokenizer_files import for_serving
from loomtrain.interop.hf.write import (
    SHARD_BYTES,
    json_bytes,
    model_writes,
    write_file,
    write_files,
)
from loomtrain.utils.fencing import Fence


def export(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    group: Group = ALONE,
    fence: Fence | None = None,
) -> None:
    """Write the model, with any adapter merged in. All ranks of `group` call this."""
    prepare = partial(_model_writes, checkpoint, choose_dtype(checkpoint.meta, dtype), shard_bytes)
    write_together(out, prepare, group, fence)


def export_adapter(checkpoint: Checkpoint, out: Path, fence: Fence | None = None) -> None:
    """Write the LoRA adapter, if there is one."""
    lora = checkpoint.lora
    if lora is None:
        return
    weights = _Weights(checkpoint)
    dtype = choose_dtype(checkpoint.meta, None)
    writes = adapter_writes(checkpoint, weights.model, lora, weights.read, dtype)
    writes.append(partial(_write_small_files, checkpoint))
    write_together(out, lambda: writes, ALONE, fence)


class _Weights:
    """A checkpoint's parameters, whole and in fp32, as an export needs them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.lora = checkpoint.lora
        self.model = models.create(checkpoint.architecture, checkpoint.head, self.lora)
        self._stored_names: dict[str, str] = {}
        for first_name, names in self.model.aliases().items():
            self._stored_names |= dict.fromkeys(names, first_name)

    def read(self, name: str) -> Tensor:
        """Return a parameter by any of its names. A regression head comes in the user's units."""
        values = self.checkpoint.weight(self._stored_names[name])
        return in_users_units(name, values, self.checkpoint.meta.choices.target_scale)

    def read_merged(self, name: str) -> Tensor:
        """Return a parameter with its adapter's update added, if it has one."""
        values = self.read(name)
        module, _, attribute = name.rpartition(".")
        if self.lora is None or attribute != "weight":
            return values
        if not self.checkpoint.has_weight(f"{module}.lora_b"):
            return values
        lora_b = self.read(f"{module}.lora_b")
        lora_a = self.read(f"{module}.lora_a")
        return values.addmm_(lora_b, lora_a, alpha=self.lora.alpha / self.lora.rank)


def _model_writes(checkpoint: Checkpoint, dtype: str, shard_bytes: int) -> list[Write]:
    weights = _Weights(checkpoint)
    without_adapter = models.create(checkpoint.architecture, checkpoint.head)
    writes = model_writes(without_adapter, weights.read_merged, dtype, shard_bytes)
    writes.append(partial(_write_small_files, checkpoint))
    writes.append(partial(write_file, "README.md", model_card(checkpoint)))
    return writes


def _small_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the tokenizer's files, and the settings for generating and for reading rows."""
    files = for_serving(checkpoint.model_files(), checkpoint.architecture, checkpoint.head)
    files[INPUT_SETTINGS] = json_bytes(input_settings(checkpoint.meta.settings))
    return files


def _write_small_files(checkpoint: Checkpoint, folder: Path) -> None:
    write_files(_small_files(checkpoint), folder)
