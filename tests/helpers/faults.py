"""Callbacks that make things go wrong on one rank. They are configured as a user's would be."""

import errno
import os
import signal
import time
from pathlib import Path

import torch
from pytorch_lightning import Callback

from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.utils.storage import Folder


def callbacks(target, **settings):
    return (
        "trainer.callbacks=[{"
        + ",".join(f"{key}:{value}" for key, value in {"_target_": target, **settings}.items())
        + "}]"
    )


def fault(what, where, step, rank=1, **settings):
    return callbacks(
        "helpers.faults.Fault", what=what, where=where, step=step, rank=rank, **settings
    )


class Fault(Callback):
    """Does `what` at `where` in a `step`, counted from 1. With `once`, not after a restart."""

    def __init__(self, what, where, step, rank, seconds=0.0, once=False):
        self.what = what
        self.where = where
        self.step = step
        self.rank = rank
        self.seconds = seconds
        self.once = once
        self.now = self.saving = self.times = 0

    def on_train_start(self, trainer, module):
        if trainer.global_rank != self.rank:
            return
        owner, name = {
            "data": (module.run.spec.objective, "sequences"),
            "forward": (module.model, "forward"),
            "validation": (module.run.train_step, "evaluate"),
            "save": (Folder, "write"),
        }[self.where]
        original = getattr(owner, name)

        def struck(*args, **kwargs):
            if (self.saving if self.where == "save" else self.now) == self.step and not (
                self.once and Path("struck").exists()
            ):
                Path("struck").touch()
                self.times += 1
                self.strike()
            return original(*args, **kwargs)

        def save(manager, step, snapshot):  # in the background it runs during later steps
            self.saving = step
            return plain_save(manager, step, snapshot)

        setattr(owner, name, struck)
        plain_save, CheckpointManager._save = CheckpointManager._save, save

    def on_train_batch_start(self, trainer, module, batch, index):
        self.now = trainer.global_step + 1

    def strike(self):
        if self.what == "raise":
            raise ValueError("the planted fault")
        if self.what == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        if self.what.startswith("E"):
            raise OSError(getattr(errno, self.what), os.strerror(getattr(errno, self.what)))
        os.kill(os.getpid(), getattr(signal, self.what))
        time.sleep(self.seconds * (self.times == 1))


class Poison(Callback):
    """Puts a NaN into one gradient on rank 1."""

    def __init__(self, steps):
        self.steps, self.now = steps, 0

    def on_train_start(self, trainer, module):
        if trainer.global_rank == 1:
            weight = module.model.blocks["1"].query.weight
            weight.register_hook(
                lambda grad: (
                    grad.index_fill(0, torch.tensor(0), torch.nan)
                    if self.now in self.steps
                    else grad
                )
            )

    def on_train_batch_start(self, trainer, module, batch, index):
        self.now = trainer.global_step + 1


class History(Callback):
    """Writes down, for every step of every job of a run, what Lightning told it."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.seen.append(
            (trainer.global_step, trainer.current_epoch, round(outputs["loss"].item(), 4))
        )

    def on_fit_end(self, trainer, module):
        if trainer.is_global_zero:
            Path("history").write_text(repr(self.seen))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def flip_a_bit(path):
    """In a rank's file, this damages a weight."""
    content = bytearray(path.read_bytes())
    content[0] ^= 1
    path.write_bytes(content)


class DamagesOldest(Callback):
    """Flips a bit in the run's oldest checkpoint, when training ends."""

    def on_train_end(self, trainer, module):
        flip_a_bit(min(Path("run/checkpoints").glob("step-*")) / "rank-0.bin")


class HalvesAtTheEnd(Callback):
    """Halves the weights in a hook that ends the run, or raises there if a file `fail` exists."""

    def __init__(self, hook):
        self.hook = hook

    def on_train_epoch_end(self, trainer, module):
        self.strike("on_train_epoch_end", module)

    def on_train_end(self, trainer, module):
        self.strike("on_train_end", module)

    def strike(self, hook, module):
        if hook != self.hook:
            return
        if Path("fail").exists():
            raise ValueError("the planted fault")
        with torch.no_grad():
            for parameter in module.model.parameters():
                parameter.mul_(0.5)
