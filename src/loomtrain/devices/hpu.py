"""A node's Gaudi cards, in eager mode. Written from Intel's documents; not yet run on one."""

import os
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from loomtrain.devices.recipe_cache import local_folder_for
from loomtrain.devices.vendor import Vendor
from loomtrain.errors import UserError
from loomtrain.specs.chips.datasheets import GAUDIS
from loomtrain.specs.devices import DEVICES
from loomtrain.specs.layout import Layout

if TYPE_CHECKING:
    from loomtrain.devices.ranks.hpu import HpuRank

_BRIDGE = "habana_frameworks.torch.hpu"
_INSTALL = (
    "Intel's habanalabs-installer.sh install --type pytorch, "
    "or use an image of vault.habana.ai/gaudi-docker"
)
_RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
_CACHE_MEGABYTES = 65536
_SET_BY_THE_IMPORT = (
    "HLS_MODULE_ID",
    "ID",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)


class Hpu(Vendor):
    spec = DEVICES["hpu"]
    backend = "hccl"

    def check_software(self) -> None:
        self.require_package("habana-torch-plugin", _INSTALL)

    def environment(self) -> dict[str, str]:
        return {
            _RECIPE_CACHE: os.environ.get(_RECIPE_CACHE) or self._recipe_cache(),
            "PT_HPU_LAZY_MODE": "0",
            "PT_ENABLE_INT64_SUPPORT": "1",
            "PT_COMPILE_ONLY_MODE": "1" if self.compile_only else "0",
        }

    def _recipe_cache(self) -> str:
        """Return the cache's folder, whether to empty it first, and its greatest size."""
        folder = local_folder_for(Path(self.cache_location()))
        return f"{folder},false,{_CACHE_MEGABYTES}"

    def count(self) -> int:
        exported_before = set(os.environ)
        hpu = import_module(_BRIDGE)
        is_available = hpu.is_available()
        if "LOCAL_RANK" not in exported_before:
            # Under mpirun the import takes this process for a rank, and binds it to a card.
            # The ranks that it starts would inherit that.
            for name in _SET_BY_THE_IMPORT:
                if name not in exported_before:
                    os.environ.pop(name, None)
        if not is_available:
            raise UserError(
                "No Gaudi card can be used. Check hl-smi, or set trainer.accelerator=cpu."
            )
        return hpu.device_count()

    def memory(self, local_ranks: int) -> int:
        model = import_module(_BRIDGE).get_device_name().lower()
        return GAUDIS.get(model, GAUDIS["gaudi2"]).memory

    def prepare_node(self, layout: Layout, local_ranks: int, is_rank: bool) -> None:
        if not is_rank and local_ranks > 1 and "HLS_MODULE_ID" in os.environ:
            raise UserError(
                f"HLS_MODULE_ID is set, so all {local_ranks} ranks would take that one card. "
                "Unset it, and choose the cards with HABANA_VISIBLE_MODULES."
            )

    def init_method(self, default: str) -> str:
        import_module("habana_frameworks.torch.distributed.hccl")  # registers the back end
        return default

    def setup(self, local_rank: int, local_ranks: int) -> "HpuRank":
        from loomtrain.devices.ranks.hpu import take_card

        return take_card(self.spec, local_rank, self.config.trainer.deterministic)
