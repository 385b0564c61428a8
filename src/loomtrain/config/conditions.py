"""The words in which a setting says when it has an effect.

A condition is only data. The config reference prints its `text`, and resolve/effects.py decides
whether it holds.
"""

from dataclasses import dataclass
from enum import Enum


class When(Enum):
    """The conditions that take no argument."""

    ALWAYS = "always"
    NEVER = "never"
    # Only the data can tell. A task that obeys such a key lists it among its `used_keys`.
    DATA_USES_IT = "on data that it applies to"

    VALIDATION_DATA = "with validation data"
    VALIDATION_ON = "with `trainer.limit_val_batches` above 0"
    VALIDATING = "with validation"
    PROFILED = "if the run reaches those steps"

    CHECKPOINTS = "with checkpoints"
    CHECKPOINT_FOLDER = "with checkpoints to save or to resume"
    KEEPING = "with checkpoints and `save_top_k` other than 0"
    RANKING = "with checkpoints and `save_top_k` above 0"
    SAVING_MIDWAY = "with saves before the run's end"

    RAY = "with `launcher=ray`"
    NO_RAY = "without Ray"
    SEVERAL_NODES = "on several nodes"
    TENSOR_PARALLEL = "with tensor parallelism"
    PIPELINE = "with pipeline parallelism"
    MIXED_PRECISION = "in mixed precision"
    NOT_PORTABLE = "outside portable mode"
    COMPILING = "when compiling"

    NEW_MODEL = "without a `config.json` in `model.pretrained`"
    FROM_NXDT = "when starting from an NxDT checkpoint"
    ROPE = "in a model with RoPE"
    WINDOW = "in a model with a window"
    BALANCING = "with `output_router_logits`"
    BIASES = "in a model with biases"
    TOKENIZER = "with a tokenizer"
    NO_OTHER_LENGTH = "without another `data.seq_length`"
    NORMS_DECAY = "with weight decay, and without LoRA"
    SELECTIVE = "with `selective`, if the model has the parts"

    @property
    def text(self) -> str:
        return self.value


@dataclass(frozen=True)
class With:
    """Another setting is true, or has a value that is not empty."""

    key: str

    @property
    def text(self) -> str:
        return f"with `{self.key}`"


@dataclass(frozen=True)
class Without:
    """Another setting is null."""

    key: str

    @property
    def text(self) -> str:
        return f"without `{self.key}`"


@dataclass(frozen=True)
class OneOf:
    """Another setting, such as the optimizer's name, has one of these values."""

    key: str
    names: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"with {', '.join(self.names)}"


@dataclass(frozen=True)
class OnDevices:
    names: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"on {', '.join(self.names)}"


@dataclass(frozen=True)
class ForTasks:
    """The task is one of these, or else the user's own, which may read any key."""

    names: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"with task={', '.join(self.names)}"


@dataclass(frozen=True)
class Either:
    first: When
    second: When

    @property
    def text(self) -> str:
        return f"{self.first.text}, or {self.second.text}"


Condition = When | With | Without | OneOf | OnDevices | ForTasks | Either

VENDOR_DEVICES = ("neuron", "hpu", "tpu", "xla")
