"""Ordinary torch optimizers over the buckets' flat master weights. They act element by element, so any cut is fine."""

import inspect
from typing import Any

import torch

from loomtrain.config.schema import TRACED_OPTIMIZERS, Optim
from loomtrain.optim.traced import Traced
from loomtrain.parallel.buckets import Bucket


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


def _fused_adam(groups: list[dict[str, Any]], lr: float, betas: Any = (0.9, 0.999), eps: float = 1e-8) -> Any:
    from apex.optimizers import FusedAdam

    class Counted(FusedAdam):
        """apex counts steps by group, skipped ones too. A checkpoint needs the count beside the moments."""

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


_KINDS: dict[str, Any] = {
    "adamw": torch.optim.AdamW,
    "adamw_fp32OptState": LegacyAdamW,
    "fused_adam": _fused_adam,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "rprop": torch.optim.Rprop,
}


def moments_of(optim: Optim) -> int:
    """How many numbers the optimizer keeps for each weight."""
    with_momentum = optim.name in ("sgd", "rmsprop") and bool(optim.momentum)
    return {"sgd": 0, "adagrad": 1, "rmsprop": 1}.get(optim.name, 2) + with_momentum


def create_optimizer(optim: Optim, buckets: list[Bucket], portable: bool) -> torch.optim.Optimizer:
    decay = (0.01 if optim.name == "adamw" else 0.0) if optim.weight_decay is None else optim.weight_decay
    groups = [
        {"params": [bucket.master for bucket in buckets if bucket.decays == decays], "weight_decay": decay * decays}
        for decays in (True, False)
    ]
    if portable and optim.name in TRACED_OPTIMIZERS:
        return Traced(groups, optim)
    kind = _KINDS[optim.name]
    given = {
        "betas": optim.betas,
        "eps": optim.eps or (1e-6 if kind is LegacyAdamW else None),
        "momentum": optim.momentum,
    }
    given["fused"] = optim.name in ("adamw", "adam", "sgd") or None
    accepted = inspect.signature(kind).parameters
    return kind(
        groups, optim.lr, **{name: value for name, value in given.items() if value is not None and name in accepted}
    )
