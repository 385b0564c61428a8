"""What each of the schema's conditions means."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import assert_never

from loomtrain.config.conditions import (
    VENDOR_DEVICES,
    Condition,
    Either,
    ForTasks,
    OnDevices,
    OneOf,
    When,
    With,
    Without,
)
from loomtrain.config.schema import Config
from loomtrain.config.values import value_of
from loomtrain.resolve.locate import Kind, locate
from loomtrain.resolve.model import architecture_of, is_hugging_face
from loomtrain.resolve.sources import has_validation, has_validation_data
from loomtrain.specs.devices import expected_device
from loomtrain.specs.families.architecture import Architecture


@dataclass
class Situation:
    """A config on this machine. The model and the device are looked up only if they matter."""

    config: Config

    @cached_property
    def _architecture(self) -> Architecture:
        return architecture_of(self.config)

    @cached_property
    def _device(self) -> str:
        return expected_device(self.config.trainer.accelerator)

    def meets(self, condition: Condition) -> bool:
        config = self.config
        match condition:
            case When():
                return self._meets_plain(condition)
            case With(key):
                return bool(value_of(config, key))
            case Without(key):
                return value_of(config, key) is None
            case OneOf(key, names):
                return value_of(config, key) in names
            case OnDevices(names):
                return self._device in names
            case ForTasks(names):
                return isinstance(config.task, dict) or config.task in names
            case Either(first, second):
                return self.meets(first) or self.meets(second)
            case _:
                assert_never(condition)

    def _meets_plain(self, condition: When) -> bool:
        """This is the table of meanings. mypy refuses it if a member of `When` is missing."""
        config = self.config
        trainer = config.trainer
        strategy = config.distributed_strategy
        saves_checkpoints = config.exp_manager.create_checkpoint_callback
        checkpointing = config.exp_manager.checkpoint_callback_params
        match condition:
            case When.ALWAYS | When.DATA_USES_IT:
                return True
            case When.NEVER:
                return False

            case When.VALIDATION_DATA:
                return has_validation_data(config)
            case When.VALIDATION_ON:
                return trainer.limit_val_batches > 0
            case When.VALIDATING:
                return has_validation(config)
            case When.PROFILED:
                return _reaches_the_profile(config)

            case When.CHECKPOINTS:
                return saves_checkpoints
            case When.CHECKPOINT_FOLDER:
                return saves_checkpoints or _may_have_checkpoints_to_resume(config)
            case When.KEEPING:
                return saves_checkpoints and checkpointing.save_top_k != 0
            case When.RANKING:
                return saves_checkpoints and checkpointing.save_top_k > 0
            case When.SAVING_MIDWAY:
                by_interval = checkpointing.every_n_train_steps or checkpointing.train_time_interval
                return bool(by_interval) or checkpointing.monitor != "step"

            case When.RAY:
                return config.launcher.name == "ray"
            case When.NO_RAY:
                return config.launcher.name != "ray"
            case When.SEVERAL_NODES:
                return trainer.num_nodes != 1
            case When.TENSOR_PARALLEL:
                is_auto = "distributed_strategy.tensor_model_parallel_size" in strategy.auto
                return is_auto or strategy.tensor_model_parallel_size > 1
            case When.PIPELINE:
                is_auto = "distributed_strategy.pipeline_model_parallel_size" in strategy.auto
                return is_auto or strategy.pipeline_model_parallel_size > 1
            case When.MIXED_PRECISION:
                return config.precision.type != "fp32"
            case When.NOT_PORTABLE:
                return not trainer.portable
            case When.COMPILING:
                return config.compile.enabled or self._device in VENDOR_DEVICES

            case When.NEW_MODEL:
                return not is_hugging_face(config.model.pretrained)
            case When.FROM_NXDT:
                sources = (config.model.pretrained, config.exp_manager.resume_from_checkpoint)
                return any(locate(source) is Kind.NXDT for source in sources if source)
            case When.ROPE:
                return bool(self._architecture.rope_theta)
            case When.WINDOW:
                return bool(self._architecture.window)
            case When.BALANCING:
                return bool(self._architecture.hf.get("output_router_logits"))
            case When.BIASES:
                return _has_biases(self._architecture)
            case When.TOKENIZER:
                return any(vars(config.data.tokenizer).values())
            case When.NO_OTHER_LENGTH:
                return config.data.seq_length in (None, config.model.encoder_seq_length)
            case When.NORMS_DECAY:
                return _has_weight_decay(config) and config.model_alignment_strategy.peft is None
            case When.SELECTIVE:
                is_selective = config.model.activations_checkpoint_granularity == "selective"
                return is_selective and _has_the_recomputed_parts(config, self._architecture)
            case _:
                assert_never(condition)


def _reaches_the_profile(config: Config) -> bool:
    trainer = config.trainer
    if trainer.max_steps is None:
        return True
    if isinstance(trainer.profile_steps, tuple):
        first_profiled, _ = trainer.profile_steps
    else:
        first_profiled = 2  # a count of steps begins after the first
    return trainer.max_steps >= first_profiled


def _may_have_checkpoints_to_resume(config: Config) -> bool:
    """A run that saves none still resumes from those that are there."""
    folder = config.exp_manager.checkpoint_dir or ""
    return "://" in folder or Path(folder).is_dir()


def _has_biases(architecture: Architecture) -> bool:
    if not architecture.causal or architecture.norm == "layer":
        return True
    return architecture.attention_bias or architecture.mlp_bias


def _has_weight_decay(config: Config) -> bool:
    optim = config.model.optim
    if optim.weight_decay is None:
        return optim.name == "adamw"
    return optim.weight_decay > 0 and optim.name != "rprop"


def _has_the_recomputed_parts(config: Config, architecture: Architecture) -> bool:
    parts = config.model.activations_checkpoint_recompute or ()
    if "ActivationMultiplyMLP" in parts and (architecture.experts or not architecture.gated_mlp):
        return False
    return not ("LlamaRMSNorm" in parts and architecture.norm == "layer")
