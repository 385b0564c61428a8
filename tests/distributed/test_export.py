"""An export that the ranks share."""

import os
from pathlib import Path

from helpers.processes import ROOT, on_ranks

from loomtrain.checkpoint.hf.export import export
from loomtrain.checkpoint.manager import open_checkpoint
from loomtrain.collectives.group import ALONE

SOURCE = str(ROOT / "tests/fixtures/format-1/step-2")


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def exported(run, stop):
    """Together; with a last rank that fails; and with one that has a disk of its own."""
    group, checkpoint, read = run.mesh.cpu, open_checkpoint(SOURCE, ALONE), []
    weight, last = checkpoint.weight, group.rank == group.size - 1

    def failing(name):
        raise OSError("No space left")

    checkpoint.weight = lambda name: read.append(name) or weight(name)
    export(checkpoint, Path("together"), shard_bytes=600, group=group)
    names, seen = list(read), files_of("together")

    checkpoint.weight, message = failing if last else weight, None
    try:
        export(checkpoint, Path("failed"), shard_bytes=600, group=group)
    except Exception as error:
        message = str(error)

    if last:
        Path("node").mkdir()
        os.chdir("node")
    export(checkpoint, Path("apart"), shard_bytes=600, group=group)
    return group.all_gather_object((names, seen, message))


def test_ranks_share_an_export_and_its_failure(zoo):
    words = zoo.config("llama"), "trainer.devices=3", "data.global_batch_size=6", "data.micro_batch_size=1"
    names, seen, messages = zip(*on_ranks(words, exported), strict=True)
    export(open_checkpoint(SOURCE, ALONE), Path("alone"), shard_bytes=600)
    assert [*seen, files_of("apart")] == [files_of("alone")] * 4
    assert all(names) and sum(map(len, names)) == len(set().union(*names))
    assert all("No space left" in message for message in messages) and "rank 2" in messages[0]
    assert not list(Path().glob("*failed*"))
