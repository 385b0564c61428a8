"""A run with no cluster, weights or data: built by the same code, on fake tensors and fake groups."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from loomtrain.collectives.group import Group
from loomtrain.config import Config
from loomtrain.config.derive import architecture_of
from loomtrain.config.layout import Layout
from loomtrain.config.registry import task_class
from loomtrain.config.schema import Compile
from loomtrain.config.validate import data_problems
from loomtrain.data import IGNORE, MicroBatch, Sequence, Source
from loomtrain.data.batch import collate
from loomtrain.devices.base import Device
from loomtrain.engine.build import build
from loomtrain.engine.datasets import source_of, tokenizer_of
from loomtrain.engine.inputs import Inputs
from loomtrain.engine.run import Run
from loomtrain.errors import UserError
from loomtrain.families.family import Head
from loomtrain.parallel.mesh import Mesh
from loomtrain.tasks.base import Task
from loomtrain.utils import console, torch_private


class _FakeGroup(Group):
    def all_reduce(self, tensor: Tensor, op: Any = None) -> Tensor:
        return tensor


class _FakeMesh(Mesh):
    def _new_store_group(self) -> Group:
        return self.alone

    def _new_group(self, partition: list[list[int]]) -> Group:
        ranks = next((ranks for ranks in partition if self.rank in ranks), [self.rank])
        return _FakeGroup(ranks, ranks.index(self.rank))


def task_of(config: Config) -> Task:
    """Local data is read only where it decides shapes."""
    data, size = config.data, None
    here = not any(data_problems(config)) and not (data.train_dir or "").startswith("hub:")
    if config.model.make_vocab_size_divisible_by and not config.model.vocab_size:
        with suppress(UserError):
            size = (tokenizer := tokenizer_of(config)) and tokenizer.metadata["size"]
        if not size:
            console.say("Without the tokenizer, a vocabulary of 32,000 is assumed. Set model.vocab_size to change it.")
    task = task_class(config)(config, architecture_of(config, size or None), None)

    def read(source: Source) -> None:
        task.tokenizer = tokenizer_of(config)
        task.read(source)

    validates = data.val_dir and config.trainer.limit_val_batches and not data.val_dir.startswith("hub:")
    splits = ["train"] + ["validation"] * bool(validates) if here and data.train_dir else []
    task.infer_shapes({split: source_of(config, split) for split in splits}, read)
    return task


@contextmanager
def fake_run(config: Config, task: Task, layout: Layout, rank: int, device: Device) -> Iterator[Run]:
    """That rank's run, uncompiled. Its tensors can be computed with only inside this block."""
    with torch_private.fake_tensors():
        mesh = _FakeMesh(layout, rank, device, task.architecture.kv_heads, 0)
        yield build(replace(config, compile=Compile(enabled=False)), Inputs(task, None, None, None), mesh)


def fake_batch(run: Run, tokens: int, targets: int | None = None) -> MicroBatch:
    """Sequences of the greatest length, to that many tokens. By default with as many targets as the task would have."""
    longest, task = run.shape.max_length, run.task
    if targets is None:
        per_sequence = task.head is Head.CLASSIFICATION
        targets = -(-tokens // longest) if per_sequence else round(task.label_share(run.config) * tokens)
    labels = np.where(np.arange(tokens) < targets, 0, IGNORE)
    parts = np.split(labels, range(longest, tokens, longest))
    parts += [parts[0][:1]] * (len(parts) % task.sequences_in_example)
    return collate([Sequence(np.zeros_like(part), part) for part in parts], run.shape, run.device.torch_device)
