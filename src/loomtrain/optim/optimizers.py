"""torch optimizers over the buckets' flat master weights. They act element by element, so any sharding works."""

import inspect
from typing import Any

import torch

from loomtrain.config.schema import CAPTURABLE_OPTIMIZERS, Optim
from loomtrain.optim.capturable import CapturableOptimizer
from loomtrain.parallel.data_parallel import Bucket


class LegacyAdamW(torch.optim.AdamW):
    """NxDT's `adamw_fp32OptState`: eps is added before the bias correction, and weights decay after the update."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            eps, decay = group["eps"], group["weight_decay"]
            learning = [master for master in group["params"] if master.grad is not None]
            for master in learning:
                state = self.state[master]
                if not state:
                    state.update(step=torch.zeros(()), exp_avg=master * 0, exp_avg_sq=master * 0)
                state["step"] += 1
                (first, second), step = group["betas"], state["step"].item()
                state["exp_avg"].lerp_(master.grad, 1 - first)
                state["exp_avg_sq"].mul_(second).addcmul_(master.grad, master.grad, value=1 - second)
                rate = group["lr"] * (1 - second**step) ** 0.5 / (1 - first**step)
                master.addcdiv_(state["exp_avg"], state["exp_avg_sq"].sqrt().add_(eps), value=-rate)
                master.mul_(1 - group["lr"] * decay)
        return loss


def _fused_adam(groups: list[dict[str, Any]], lr: float, betas: Any, eps: float) -> Any:
    from apex.optimizers import FusedAdam

    class Counted(FusedAdam):
        """apex counts steps by group, skipped ones too. A checkpoint needs the count in its state."""

        def step(self, closure: Any = None) -> Any:
            loss = closure() if closure else None
            masters = [master for group in self.param_groups for master in group["params"]]
            if masters[0].grad is not None:
                done = int(self.state[masters[0]].get("step", 0))
                for group in self.param_groups:
                    group["step"] = done
                super().step()
                for master in masters:
                    self.state[master]["step"] = torch.tensor(done + 1.0)
            return loss

    return Counted([group for group in groups if group["params"]], lr=lr, betas=betas, eps=eps, adam_w_mode=True)


_IN_TORCH = "AdamW", "SGD", "Adam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "Rprop"
_KINDS = {name.lower(): getattr(torch.optim, name) for name in _IN_TORCH}
_KINDS |= {"adamw_fp32OptState": LegacyAdamW, "fused_adam": _fused_adam}
_EPS = {"adamw_fp32OptState": 1e-6, "adadelta": 1e-6, "adagrad": 1e-10}  # defaults other than 1e-8


def state_per_weight(optim: Optim) -> int:
    """How many numbers the optimizer keeps for each weight."""
    with_momentum = optim.name in ("sgd", "rmsprop") and bool(optim.momentum)
    return {"sgd": 0, "adagrad": 1, "rmsprop": 1}.get(optim.name, 2) + with_momentum


def create_optimizer(optim: Optim, buckets: list[Bucket], portable: bool) -> torch.optim.Optimizer:
    decay = (0.01 if optim.name == "adamw" else 0.0) if optim.weight_decay is None else optim.weight_decay
    groups = [
        {"params": [bucket.master for bucket in buckets if bucket.decays == decays], "weight_decay": decay * decays}
        for decays in (True, False)
    ]
    eps = optim.eps or _EPS.get(optim.name, 1e-8)
    given: dict[str, Any] = {"betas": optim.betas or (0.9, 0.999), "eps": eps, "momentum": optim.momentum}
    if portable and optim.name in CAPTURABLE_OPTIMIZERS:
        return CapturableOptimizer(groups, optim.name, optim.lr, **given)
    given["fused"] = optim.name in ("adamw", "adam", "sgd") or None
    kind = _KINDS[optim.name]
    accepted = inspect.signature(kind).parameters
    return kind(groups, optim.lr, **{name: each for name, each in given.items() if each and name in accepted})
