"""Each Gaudi rank must get a card of its own."""

import atexit
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.processes import ROOT

from loomtrain import UserError, load_config
from loomtrain.devices.hpu import Hpu
from loomtrain.launch.environment import detect_launcher
from loomtrain.specs.layout import Layout

SECOND_NODE_OF_MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
    "MASTER_ADDR": "head",
}


def test_counting_the_cards_does_not_make_this_process_a_rank(zoo, machine, monkeypatch):
    machine({}, {})
    monkeypatch.syspath_prepend(ROOT / "tests/helpers/fake_vendors")
    from as_hpu import take_a_card

    def is_available():
        take_a_card()
        return True

    bridge = SimpleNamespace(is_available=is_available, device_count=lambda: 8)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpu", bridge)
    os.environ.update(SECOND_NODE_OF_MPIRUN)
    device = Hpu(load_config(zoo.config("llama")))
    before = dict(os.environ)

    assert device.count() == 8
    assert os.environ == before
    assert detect_launcher().starts_ranks


def test_one_exported_card_for_several_ranks_is_refused(zoo, machine):
    machine({}, {})
    os.environ["HLS_MODULE_ID"] = "3"
    device = Hpu(load_config(zoo.config("llama")))
    with pytest.raises(UserError, match="all 8 ranks would take that one card"):
        device.prepare_node(Layout(dp=16), local_ranks=8, is_rank=False)


def mounts_with(shared_kind):
    shared = str(Path("shared folder").absolute()).replace(" ", r"\040")
    return {"proc/mounts": f"/dev/sda / ext4 rw 0 0\nserver:/home {shared} {shared_kind} rw 0 0\n"}


def recipe_folder(config):
    folder, _deletes, _megabytes = (
        Hpu(config).environment()["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")
    )
    return Path(folder)


@pytest.fixture
def with_shared_cache(zoo):
    Path("shared folder").mkdir()
    Path("shared folder/old.recipe").write_text("old")
    return load_config(zoo.config("llama"), ["compiler_cache_url='shared folder'"])


def test_a_cache_on_a_local_disk_is_used_where_it_is(machine, with_shared_cache):
    machine(mounts_with("xfs"), {})
    assert recipe_folder(with_shared_cache) == Path("shared folder").absolute()


def test_a_cache_on_nfs_is_used_through_a_local_copy(machine, with_shared_cache, monkeypatch):
    machine(mounts_with("nfs4"), {})
    monkeypatch.setattr(atexit, "register", lambda *_: None)
    folder = recipe_folder(with_shared_cache)
    assert not folder.is_relative_to(Path("shared folder").absolute())
    assert (folder / "old.recipe").read_text() == "old"


def test_new_recipes_reach_the_cache_on_nfs_at_the_end(machine, with_shared_cache, monkeypatch):
    machine(mounts_with("nfs4"), {})
    at_exit = []
    monkeypatch.setattr(atexit, "register", lambda *call: at_exit.append(partial(*call)))
    folder = recipe_folder(with_shared_cache)
    (folder / "new.recipe").write_text("new")
    (folder / "unfinished.metadata").touch()
    for call in at_exit:
        call()

    shared = {path.name: path.read_text() for path in Path("shared folder").iterdir()}
    assert shared == {"old.recipe": "old", "new.recipe": "new"}
    assert not folder.exists()
