"""Downloading, tokenizing and checking. It is done before the ranks connect, or a collective would time out."""

from dataclasses import dataclass

from loomtrain import models
from loomtrain.checkpoint.hf.load import Pretrained, match_pretrained
from loomtrain.checkpoint.nxdt.resume import Position, converted, is_nxdt, position_of
from loomtrain.config import Config
from loomtrain.config.derive import architecture_of
from loomtrain.config.validate import unused_data_keys
from loomtrain.data import Rows
from loomtrain.engine.datasets import new_task, read_data
from loomtrain.models.lora import Lora
from loomtrain.tasks.base import Task


@dataclass(frozen=True)
class Inputs:
    """Small enough to hand to each rank: it names files in the cache."""

    task: Task
    train: Rows | None
    validation: Rows | None
    pretrained: Pretrained | None
    position: Position | None = None  # set where the checkpoint to start from is NxDT's, and so is in `pretrained`

    def model_files(self) -> dict[str, bytes]:
        """What `model/` holds besides the weights and config.json, by relative path. Checkpoints carry these."""
        files = self.task.tokenizer.files if self.task.tokenizer else {}
        return {name: path.read_bytes() for name, path in files.items()}


def gather_inputs(config: Config) -> Inputs:
    data, task = config.data, new_task(config)
    train, validation = read_data(task)
    task.notices += unused_data_keys(config, task.used_keys)
    if lora := lora_of(task):
        models.create(task.architecture, task.head, lora)  # refuses targets that it lacks

    source, named, position, pretrained = config.model.pretrained, config.exp_manager.resume_from_checkpoint, None, None
    if named and is_nxdt(named):
        source = named
        position = Position(0, 0) if config.model.weight_init_only else position_of(named, data.global_batch_size)
    if source:
        if is_nxdt(source):
            source = str(converted(source, architecture_of(config, task.architecture.vocab_size)))
        pretrained = match_pretrained(source, models.create(task.architecture, task.head), task.keeps_head)
        task.notices += filter(None, [pretrained.notice])
    return Inputs(task, train, validation, pretrained, position)


def lora_of(task: Task) -> Lora | None:
    if not (peft := task.config.model_alignment_strategy.peft):
        return None
    dropout = peft.lora_dropout if task.config.model.dropout is None else task.config.model.dropout
    targets = peft.target_modules or task.architecture.family.lora_targets
    return Lora(peft.lora_rank, peft.lora_alpha, dropout, peft.lora_bias, targets)
