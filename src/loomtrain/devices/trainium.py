"""What the two ways to Trainium share. It is known from the machine, since asking the runtime would start it."""

import os

from loomtrain import vendors
from loomtrain.errors import UserError
from loomtrain.hardware import TRAINIUMS

_CHIPS_IN_A_FULL_NODE = 16


def _chip() -> tuple[int, int, float]:
    """Its ranks, bytes and FLOP/s."""
    instance = vendors.instance_type()
    if instance[:4] not in TRAINIUMS:
        raise UserError(
            f"This machine ({instance or 'of no known type'}) is not a Trainium instance. Set trainer.accelerator=cpu; "
            "or, to compile without the hardware, export NEURON_RT_FAKE_INSTANCE_TYPE=trn2.48xlarge."
        )
    ranks = 2 if instance.startswith("trn1") else 8 // int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2))
    return ranks, *TRAINIUMS[instance[:4]]


def count() -> int:
    ranks = _chip()[0]
    if visible := os.environ.get("NEURON_RT_VISIBLE_CORES"):
        spans = [part.split("-") for part in visible.split(",")]
        return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    if not (chips := vendors.neuron_chips() or _CHIPS_IN_A_FULL_NODE * ("NEURON_RT_FAKE_INSTANCE_TYPE" in os.environ)):
        raise UserError("There is no /dev/neuron0. Install aws-neuronx-dkms, or give the container its devices.")
    return chips * ranks


def memory() -> int:
    ranks, size, _ = _chip()
    return size // ranks


def peak_flops() -> float:
    ranks, _, flops = _chip()
    return flops / ranks
