"""A run with no cluster, weights or data: built by the same code, on fake tensors and unconnected groups."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from loomtrain import console, tasks, torch_private
from loomtrain.config import Config
from loomtrain.config.check import data_problems
from loomtrain.config.derive import architecture_of
from loomtrain.config.schema import Compile
from loomtrain.data.batch import IGNORE, MicroBatch, Sequence, collate
from loomtrain.devices.base import Device
from loomtrain.errors import UserError
from loomtrain.inputs import Inputs, source_of, tokenizer_of
from loomtrain.layout import Layout
from loomtrain.parallel.mesh import Group, Mesh
from loomtrain.run import Run, build
from loomtrain.tasks import Task
from loomtrain.tasks.classification import Classification
from loomtrain.tasks.labels import numbered


class _Unconnected(Group):
    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor

    max_ = sum_


class _UnconnectedMesh(Mesh):
    def _among(self, partition: list[list[int]], backend: str | None = None) -> Group:
        ranks = next((ranks for ranks in partition if self.rank in ranks), [self.rank])
        return _Unconnected(ranks, ranks.index(self.rank))


def task_of(config: Config) -> Task:
    """Data that is here is read only where it decides shapes: for its classes, or for the lengths of its rows."""
    data, size = config.data, None
    here = not any(data_problems(config)) and not (data.train_dir or "").startswith("hub:")
    if config.model.make_vocab_size_divisible_by and not config.model.vocab_size:
        with suppress(UserError):
            size = (tokenizer := tokenizer_of(config)) and tokenizer.facts["size"]
        if not size:
            console.say("The tokenizer is not here, so a vocabulary of 32,000 is assumed. model.vocab_size sets it.")
    task = tasks.create(config, architecture_of(config, size or None), None)
    if isinstance(task, Classification):
        if count := config.model.num_labels or len(task.architecture.labels):
            task.use_classes(numbered(count))
        elif here:
            task.tokenizer = tokenizer_of(config)
            task.read(source_of(config, "train"))
        else:
            raise UserError("The number of classes is not known without the data. Set model.num_labels.")
    elif here and data.train_dir and task.full_length:
        validates = data.val_dir and config.trainer.limit_val_batches and not data.val_dir.startswith("hub:")
        for source in (source_of(config, split) for split in ["train"] + ["validation"] * bool(validates)):
            if source.first().column("input_ids"):
                task.tokenizer = tokenizer_of(config)
                task.read(source)
    return task


@contextmanager
def rehearsed(config: Config, task: Task, layout: Layout, rank: int, device: Device) -> Iterator[Run]:
    """That rank's run, uncompiled. Its tensors can be computed with only inside this block."""
    with torch_private.fake_tensors():
        mesh = _UnconnectedMesh(layout, rank, device, task.architecture.kv_heads, 0)
        yield build(replace(config, compile=Compile(enabled=False)), Inputs(task, None, None, None), mesh)


def stand_in_batch(run: Run, tokens: int, targets: int | None = None) -> MicroBatch:
    """Sequences of the greatest length, to that many tokens. By default with as many targets as the task would have."""
    longest, task = run.shape.longest, run.inputs.task
    if targets is None:
        share = run.config.data.mask_probability if run.config.task == "masked_lm" else 1
        targets = -(-tokens // longest) if task.classifies else round(share * tokens)
    labels = np.where(np.arange(tokens) < targets, 0, IGNORE)
    parts = np.split(labels, range(longest, tokens, longest))
    parts += [parts[0][:1]] * (len(parts) % task.sequences_in_example)
    return collate([Sequence(np.zeros_like(part), part) for part in parts], run.shape, run.mesh.device.place)
