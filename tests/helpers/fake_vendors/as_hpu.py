"""Gaudi's bridge."""

import os

from plug_in import AT_IMPORT, module, noting, register

FROM_MPI = {"RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK", "WORLD_SIZE": "SIZE"}


def take_a_card():
    """Importing any part of the real package does this, in whichever process."""
    env = os.environ
    if not FROM_MPI.keys() <= env.keys():
        if "OMPI_COMM_WORLD_SIZE" in env:
            for name, mpi_name in FROM_MPI.items():
                env[name] = env[f"OMPI_COMM_WORLD_{mpi_name}"]
        env.setdefault("MASTER_ADDR", "localhost")
        env.setdefault("MASTER_PORT", "12345")
    if "LOCAL_RANK" in env and env["WORLD_SIZE"] != "1":
        env.setdefault("HLS_MODULE_ID", env["LOCAL_RANK"])


def load():
    take_a_card()

    def before_group():
        assert AT_IMPORT["PT_HPU_LAZY_MODE"] == "0", "hpu_backend needs eager mode"
        assert AT_IMPORT["PT_HPU_RECIPE_CACHE_CONFIG"].count(",") <= 2, "it has three fields"
        assert {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= AT_IMPORT.keys()
        assert os.environ.get("HLS_MODULE_ID", "0") == os.environ["LOCAL_RANK"], (
            "another rank has that card"
        )

    register("hpu", "hccl", "hpu_backend", before_group)
    module("habana_frameworks.torch.distributed.hccl")
    module("habana_frameworks.torch.hpu.random", manual_seed=noting("seed"))
    card = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda: "GAUDI2",
    }
    module("habana_frameworks.torch.hpu", max_memory_allocated=noting("peak", 1234), **card)
