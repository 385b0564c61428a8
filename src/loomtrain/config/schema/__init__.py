"""Every setting: its type, default, range, meaning and conditions.

docs/config-reference.md is generated from it.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from loomtrain.config.conditions import OnDevices, When, Without
from loomtrain.config.origin import Origin
from loomtrain.config.schema.alignment import Alignment, Peft
from loomtrain.config.schema.data import Data, WeightedSource
from loomtrain.config.schema.declare import section, setting
from loomtrain.config.schema.model import (
    CAPTURABLE_OPTIMIZERS,
    SIZE_KEYS,
    Model,
    Optim,
    Optimizer,
    Recomputed,
    Sched,
    Schedule,
)
from loomtrain.config.schema.run import (
    NO_OWN_DIR,
    Checkpointing,
    Compile,
    ExpManager,
    Launcher,
    Precision,
    Trainer,
)
from loomtrain.config.schema.strategy import MOST_RANKS, AutoKey, DistributedStrategy
from loomtrain.specs.data_choices import DataChoices
from loomtrain.specs.tasks import TASKS
from loomtrain.utils.notice import Notice
from loomtrain.utils.repositories import NO_COMMITS, Commits

__all__ = [
    "CAPTURABLE_OPTIMIZERS",
    "MOST_RANKS",
    "SIZE_KEYS",
    "Alignment",
    "AutoKey",
    "Checkpointing",
    "Compile",
    "Config",
    "Data",
    "Model",
    "Optim",
    "Optimizer",
    "Peft",
    "Recomputed",
    "Sched",
    "Schedule",
    "Trainer",
    "WeightedSource",
]

TaskName: Any = Literal[*TASKS]


@dataclass(frozen=True)
class Config:
    name: str = setting(
        "run",
        "Names the run's folder. Default: the config file's name.",
        NO_OWN_DIR,
        Without("exp_manager.name"),
        free=True,
    )
    task: TaskName | dict[str, Any] = setting(
        "causal_lm",
        "The training objective, or your own `Task` as `{_target_: file.py:Name}` with its "
        "arguments.",
        When.ALWAYS,
        target=True,
    )
    seed: int = setting(
        1234, "Seeds initialization, data order, masking and dropout.", When.ALWAYS, least=0
    )
    compiler_cache_url: str | None = setting(
        None,
        "A folder or `s3://` URL for compiled graphs. Null: in the user's cache.",
        When.COMPILING,
        path="always",
        free=True,
    )
    neuron: dict[str, Any] | None = setting(
        None,
        "NxDT's keys for the Neuron runtime, collected.",
        OnDevices(("neuron", "xla")),
        free=True,
    )
    trainer: Trainer = section(Trainer, free=True)
    exp_manager: ExpManager = section(ExpManager, free=True)
    distributed_strategy: DistributedStrategy = section(DistributedStrategy, free=True)
    data: Data = section(Data)
    model: Model = section(Model)
    model_alignment_strategy: Alignment = section(Alignment)
    precision: Precision = section(Precision, free=True)
    compile: Compile = section(Compile, free=True)
    launcher: Launcher = section(Launcher, free=True)

    # The fields below are no settings: no file may set them, and none is stored.
    # What is to be said at start-up.
    notices: tuple[Notice, ...] = field(default=(), compare=False, metadata={"internal": True})
    origin: Origin = field(default_factory=Origin, compare=False, metadata={"internal": True})
    # The directory in which this command has begun a run, if its fingerprint names another.
    found_in: str | None = field(default=None, compare=False, metadata={"internal": True})
    # Whether data.dev_choose_samples applies to validation data too. It does not to a file that
    # `evaluate` is given.
    limits_validation_rows: bool = field(default=True, compare=False, metadata={"internal": True})
    # The run directory or the checkpoint that `evaluate` scores. None for any other command.
    scored: str | None = field(default=None, compare=False, metadata={"internal": True})
    # The choices about the data that a resumed run began with. None if the run begins anew.
    kept: DataChoices | None = field(default=None, compare=False, metadata={"internal": True})
    # The commits at which the Hub's repositories are read. `RunSettings` stores them.
    commits: Commits = field(default=NO_COMMITS, compare=False, metadata={"internal": True})

    @property
    def tolerates_data_mistakes(self) -> bool:
        return self.kept is not None and self.kept.tolerates_mistakes
