"""A Lightning Trainer for a run that has already been built."""

from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import rank_zero_only

from loomtrain.errors import UserError
from loomtrain.lightning.display import Display
from loomtrain.lightning.module import Module
from loomtrain.lightning.strategy import MeshStrategy
from loomtrain.run import Run


def users_own(run: Run) -> tuple[list[Callback], list[Logger]]:
    rank_zero_only.rank = run.mesh.rank  # type: ignore[attr-defined]
    callbacks = [_made("trainer.callbacks", entry, Callback) for entry in run.config.trainer.callbacks]
    if any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        raise UserError(
            "trainer.callbacks has Lightning's ModelCheckpoint, which would save one rank's part of the model. "
            "Remove it, and set exp_manager.checkpoint_callback_params."
        )
    return callbacks, [_made("trainer.loggers", entry, Logger) for entry in run.config.trainer.loggers]


def _made(key: str, entry: dict[str, Any], kind: type) -> Any:
    try:
        made = instantiate(entry, _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"{key} has {entry['_target_']}, which could not be made: {error.__cause__ or error}"
        ) from error
    if not isinstance(made, kind):
        raise UserError(
            f"{key} has {entry['_target_']}, which is not a pytorch_lightning {kind.__name__}. Derive it from one."
        )
    return made


def make_trainer(module: Module, callbacks: list[Callback], loggers: list[Logger], folder: Path) -> Trainer:
    run, step = module.run, module.progress.step
    trainer = Trainer(
        strategy=MeshStrategy(run.mesh, module.stop),
        plugins=[LightningEnvironment()],  # or Lightning would take over Slurm's signals
        devices=1,
        callbacks=[Display(), *callbacks],
        logger=loggers or False,
        default_root_dir=folder,
        max_steps=run.total_steps,
        max_epochs=-1,
        reload_dataloaders_every_n_epochs=1,
        val_check_interval=1,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=run.config.trainer.num_sanity_val_steps if run.validation_batches else 0,
        log_every_n_steps=run.config.trainer.log_every_n_steps,
        inference_mode=False,
        use_distributed_sampler=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Restoring these from a Lightning checkpoint would also switch on its guesses about a half-done epoch.
    loop = trainer.fit_loop
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    loop.epoch_loop.on_load_checkpoint({"_batches_that_stepped": step})
    loop.epoch_progress.increment_by(run.order.epoch(step))
    # The step's own sum carries a signal. Lightning's broadcast would be one more wait for the device at every step.
    loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
