"""Gaudi's bridge."""

from plug_in import AT_IMPORT, module, noting, register


def load():
    def before_group():
        assert AT_IMPORT["PT_HPU_LAZY_MODE"] == "0", "hpu_backend needs eager mode"
        assert {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= AT_IMPORT.keys()

    register("hpu", "hccl", "hpu_backend", before_group)
    module("habana_frameworks.torch.distributed.hccl")
    module("habana_frameworks.torch.hpu.random", manual_seed=noting("seed"))
    card = {"is_available": lambda: True, "device_count": lambda: 2, "get_device_name": lambda: "GAUDI2"}
    module("habana_frameworks.torch.hpu", max_memory_allocated=noting("peak", 1234), **card)
