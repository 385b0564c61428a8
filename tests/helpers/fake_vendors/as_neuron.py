"""Native torch-neuronx."""

import torch.distributed as dist
from plug_in import AT_IMPORT, module, note, noting, register


def load():
    def before_group():
        visible = AT_IMPORT.get("NEURON_RT_VISIBLE_CORES")
        if visible is None:
            assert AT_IMPORT["NEURON_RT_NUM_CORES"] == AT_IMPORT["LOCAL_WORLD_SIZE"]
        elif "," in visible:  # such a list is split only at its commas
            assert visible.split(",")[int(AT_IMPORT["LOCAL_RANK"])].isdigit(), "several cores"

    def set_device(index):
        assert dist.is_initialized(), "the group must start the runtime"
        note("device", index)

    register("neuron", "neuron", "neuron", before_group)
    module(
        "torch_neuronx",
        set_device=set_device,
        max_memory_allocated=noting("peak", 1234),
        get_fallback_ops=lambda: ["aten::bernoulli"],
    )
