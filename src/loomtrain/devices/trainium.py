"""What the two ways to Trainium share. It is known from the machine, since asking the runtime would start it."""

import os

from loomtrain import vendors
from loomtrain.errors import UserError

# Of a chip: physical cores, GiB, dense bf16 FLOP/s.
_CHIPS = {"trn1": (2, 32, 190e12), "trn2": (8, 96, 667e12), "trn3": (8, 144, 671e12)}
_CHIPS_IN_A_FULL_NODE = 16


def _chip() -> tuple[int, int, float]:
    """With the ranks that it makes in place of its cores."""
    instance = vendors.instance_type()
    if instance[:4] not in _CHIPS:
        raise UserError(
            f"This machine ({instance or 'of no known type'}) is not a Trainium instance. Set trainer.accelerator=cpu; "
            "or, to compile without the hardware, export NEURON_RT_FAKE_INSTANCE_TYPE=trn2.48xlarge."
        )
    cores, memory, flops = _CHIPS[instance[:4]]
    return cores if cores == 2 else cores // int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2)), memory, flops


def count() -> int:
    ranks = _chip()[0]
    if visible := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        spans = [part.split("-") for part in visible.split(",")]
        return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    if not (chips := vendors.neuron_chips() or _CHIPS_IN_A_FULL_NODE * ("NEURON_RT_FAKE_INSTANCE_TYPE" in os.environ)):
        raise UserError("There is no /dev/neuron0. Install aws-neuronx-dkms, or give the container its devices.")
    return chips * ranks


def memory() -> int:
    ranks, gib, _ = _chip()
    return gib * 2**30 // ranks


def peak_flops() -> float:
    ranks, _, flops = _chip()
    return flops / ranks
