"""Downloading, tokenizing and checking. It is done before the ranks connect, or a collective would time out."""

from dataclasses import dataclass, field
from typing import Any

from loomtrain import models
from loomtrain.checkpoint.hf.generation import (
    GENERATION_CONFIG,
    base_settings,
    generation_config,
    with_stops_of,
    with_tokens_of,
)
from loomtrain.checkpoint.hf.load import Pretrained, has_own_head, match_pretrained
from loomtrain.checkpoint.hf.write import json_bytes
from loomtrain.checkpoint.nxdt.resume import Position, converted, is_nxdt, position_of
from loomtrain.config import Config
from loomtrain.config.derive import is_hugging_face
from loomtrain.config.validate import unused_data_keys
from loomtrain.data import Rows
from loomtrain.engine.datasets import new_task, read_data
from loomtrain.engine.task_check import check_task
from loomtrain.errors import short_list
from loomtrain.families.family import Head
from loomtrain.families.keys import exported
from loomtrain.models.lora import Lora, their_module
from loomtrain.tasks.base import Task


@dataclass(frozen=True)
class Inputs:
    """Small enough to hand to each rank: it names files in the cache."""

    task: Task
    train: Rows | None
    validation: Rows | None
    pretrained: Pretrained | None
    position: Position | None = None  # set where the checkpoint to start from is NxDT's, and so is in `pretrained`
    generation: dict[str, Any] = field(default_factory=dict)  # the settings of a model that generates
    named_validation: dict[str, Rows] = field(default_factory=dict)  # `validation` is these end to end

    def model_files(self) -> dict[str, bytes]:
        """What `model/` holds besides the weights and config.json, by relative path. Checkpoints carry these."""
        files = self.task.tokenizer.files if self.task.tokenizer else {}
        generation = {GENERATION_CONFIG: json_bytes(self.generation)} if self.generation else {}
        return {name: path.read_bytes() for name, path in files.items()} | generation


def gather_inputs(config: Config) -> Inputs:
    data, task = config.data, new_task(config)
    configured = task.architecture  # before the data and the weights have their say
    task.notices += configured.notices
    base = config.model.pretrained if is_hugging_face(config.model.pretrained) else None
    inherited = None
    if task.architecture.causal and task.head is Head.LM:
        architecture = task.architecture if base else with_tokens_of(task.tokenizer, task.architecture)
        inherited = base_settings(base, architecture)
        task.architecture = with_stops_of(inherited, architecture)
    train, validation, named_validation = read_data(task)
    if isinstance(config.task, dict) and (rows := train or validation):
        check_task(task, rows)
    task.notices += unused_data_keys(config, task.used_keys)
    was, now = configured.hf.get("problem_type"), exported(task.architecture.hf, configured.family).get("problem_type")
    if was not in (None, now or "single_label_classification"):
        task.notices.append(f"The model's problem_type is {was}, and this run's task differs. Set `task` to keep it.")

    source, named, position, pretrained = config.model.pretrained, config.exp_manager.resume_from_checkpoint, None, None
    if named and is_nxdt(named):
        source = named
        position = Position(0, 0) if config.model.weight_init_only else position_of(named, data.global_batch_size)
    if source:
        if is_nxdt(source):
            source, notices = converted(source, configured)
            task.notices += notices
        pretrained = _pretrained(source, task)
    if lora := lora_of(task):
        _check_lora(task, lora, pretrained)
    generation = {} if inherited is None else generation_config(inherited, task.architecture, task.tokenizer)
    return Inputs(task, train, validation, pretrained, position, generation, named_validation)


def _pretrained(source: str, task: Task) -> Pretrained:
    if task.architecture.tied and task.head is Head.LM and has_own_head(source, task.architecture):
        task.architecture = task.architecture.replace(tie_word_embeddings=False)
        task.notices.append(
            "The model has tie_word_embeddings, but its files hold an LM head that differs from its embedding. "
            "Both are kept, and not tied."
        )
    pretrained = match_pretrained(source, models.create(task.architecture, task.head), task.keeps_head)
    task.notices += filter(None, [pretrained.notice])
    return pretrained


def _check_lora(task: Task, lora: Lora, pretrained: Pretrained | None) -> None:
    model = models.create(task.architecture, task.head, lora)  # refuses targets that it lacks
    if not pretrained:
        return
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad and each.ndim > 1]
    if random := [task.architecture.hugging_face_names(name)[0] for name in frozen if name not in pretrained.found]:
        task.notices.append(
            f"Warning: LoRA does not train {short_list(random)}, which stays random. Start from a model that has "
            "this head, or set model_alignment_strategy.peft=null."
        )
    embedding = "embed.tokens.weight"
    if embedding in frozen and pretrained.found[embedding].stored_rows < task.architecture.vocab_size:
        modules = ["embed.tokens", *["head.output"] * (task.head is Head.LM)]
        names = dict.fromkeys([*lora.whole, *(their_module(model, name).rpartition(".")[2] for name in modules)])
        task.notices.append(
            "Warning: LoRA does not train the rows of the new tokens. "
            f"Set model_alignment_strategy.peft.modules_to_save=[{','.join(names)}]"
        )


def lora_of(task: Task) -> Lora | None:
    if not (peft := task.config.model_alignment_strategy.peft):
        return None
    dropout = peft.lora_dropout if task.config.model.dropout is None else task.config.model.dropout
    targets = peft.target_modules or task.architecture.family.lora_targets
    return Lora(peft.lora_rank, peft.lora_alpha, dropout, peft.lora_bias, targets, peft.modules_to_save or ())
