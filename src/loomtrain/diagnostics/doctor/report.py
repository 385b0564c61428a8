"""What the doctor found, as text and as JSON. It does not import torch, which may be broken."""

import platform
import textwrap
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

# The names of the checks that measure a rate.
MATMUL = "matmul peak"
ATTENTION = "attention rate"
MEMORY = "memory rate"
HOST = "host time"
WITHIN_NODE = "links within a node"
BETWEEN_NODES = "links between nodes"

_PACKAGES = ("loomtrain", "transformers", "pytorch-lightning", "numpy", "torch", "triton")
_VENDOR_PREFIXES = (
    "torch-neuronx",
    "torch-xla",
    "torch-tpu",
    "neuronx-",
    "habana-torch",
    "nvidia-nccl",
    "nvidia-cudnn",
)


@dataclass(frozen=True)
class Outcome:
    """The result of one check, over all ranks."""

    name: str
    passed: bool
    detail: str  # empty while the check is running
    avoid: str | None = None  # the override that avoids a failure
    rate: float | None = None

    def __str__(self) -> str:
        if self.passed:
            return f"ok      {self.name}: {self.detail}"
        advice = f"To avoid it, add {self.avoid}" if self.avoid else "No override avoids it."
        explanation = textwrap.indent(f"{self.detail}\n{advice}", "        ")
        return f"FAILED  {self.name}\n{explanation}"


def versions() -> dict[str, str]:
    """Return the versions of Python, and of the installed packages that training depends on."""
    found: dict[str, str] = {}
    for distribution in distributions():
        name = (distribution.name or "").lower().replace("_", "-")
        if name in _PACKAGES or name.startswith(_VENDOR_PREFIXES):
            found.setdefault(name, distribution.version)  # Python imports the first on its path
    return {"python": platform.python_version()} | dict(sorted(found.items()))


def verdict(outcomes: list[Outcome], is_complete: bool) -> str:
    failed = [outcome for outcome in outcomes if not outcome.passed]
    if not failed:
        return f"All {len(outcomes)} checks passed."
    text = f"{len(failed)} of {len(outcomes)} checks FAILED."
    if len(failed) > 1:
        text += f" Start with the first, since it may cause others: {failed[0].name}."
    if not is_complete:
        text += "\nThe job ended there, so the remaining checks did not run."
    return text


def as_json(outcomes: list[Outcome]) -> dict[str, Any]:
    """Return the object that docs/devices.md describes, and that `plan --rates` reads."""
    checks = [
        {
            "name": outcome.name,
            "passed": outcome.passed,
            "detail": outcome.detail,
            "avoid": outcome.avoid,
        }
        for outcome in outcomes
    ]
    rates = {outcome.name: outcome.rate for outcome in outcomes}
    blocks_per_second = rates.get(HOST)
    return {
        "passed": all(outcome.passed for outcome in outcomes),
        "versions": versions(),
        "checks": checks,
        "matmul_flops": rates.get(MATMUL),
        "attention_flops": rates.get(ATTENTION),
        "memory_bytes_per_second": rates.get(MEMORY),
        "host_seconds_per_block": 1 / blocks_per_second if blocks_per_second else None,
        "link_bytes_per_second": {
            "within_node": rates.get(WITHIN_NODE),
            "between_nodes": rates.get(BETWEEN_NODES),
        },
    }
