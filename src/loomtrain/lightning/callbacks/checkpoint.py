"""When checkpoints are saved, and the users' callbacks' part in them."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.engine.resume import snapshot
from loomtrain.errors import UserError


class CheckpointCallback(Callback):
    """It comes after the other callbacks, and a step's validation, so that a checkpoint has what they made of it."""

    def __init__(self, checkpoints: CheckpointManager, others: list[Callback], saved_step: int) -> None:
        self.checkpoints, self.others, self.saved_step = checkpoints, others, saved_step

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.checkpoints.wait(block=False)
        if not module.will_validate:
            self._save_if_due(module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save_if_due(module)

    def save(self, module: Any, in_background: bool = False) -> None:
        train_state = module.train_state
        if train_state.step != self.saved_step:
            train_state.callbacks = {each.state_key: _to_json(each.state_dict(), each) for each in self.others}
            self.checkpoints.save(train_state.step, snapshot(module.run, train_state), in_background)
            self.saved_step = train_state.step

    def _save_if_due(self, module: Any) -> None:
        manager, scored_every = module.run.config.exp_manager, module.run.config.trainer.val_check_interval
        interval = manager.checkpoint_callback_params.every_n_train_steps
        due = interval and module.train_state.step % interval == 0
        # Only a checkpoint of a validated step can be ranked. If the interval misses those, each of them is saved.
        aligned = interval and isinstance(scored_every, int) and interval % scored_every == 0
        ranked = manager.checkpoint_callback_params.monitor != "step" and not aligned and module.train_state.validated
        if due or ranked:
            self.save(module, manager.async_checkpointing)


def restore_callbacks(callbacks: list[Callback], states: dict[str, Any]) -> None:
    for callback in callbacks:
        state = _from_json(states.get(callback.state_key))
        if state:
            callback.load_state_dict(state)
        _to_json(callback.state_dict(), callback)  # better refused now than at the first save


def _to_json(value: Any, owner: Callback) -> Any:
    """Containers are tagged, so that they come back as they were without a pickle."""
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key, owner), _to_json(item, owner)] for key, item in value.items()]}
    if type(value) in (list, tuple, set):
        return {type(value).__name__: [_to_json(item, owner) for item in value]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(
        f"The state of the callback {type(owner).__name__} holds a {type(value).__name__}, which a checkpoint cannot "
        "store. Return numbers, text, tensors, lists and dicts from its state_dict."
    )


def _from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]))
    [(kind, items)] = value.items()
    if kind == "dict":
        return {_from_json(key): _from_json(item) for key, item in items}
    return {"list": list, "tuple": tuple, "set": set}[kind](map(_from_json, items))
