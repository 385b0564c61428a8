"""The cost of writing predictions, and a disk that has no room for the model."""

import errno
from pathlib import Path

import pytest
from helpers.predicting import predicted

from loomtrain import RunError
from loomtrain.inference.output import write_rows
from loomtrain.interop.hf import export

CHECKPOINT = Path(__file__).parents[2] / "fixtures/released/068a2fe/classifier/run"


def test_a_long_cell_that_is_almost_a_number_is_written():
    cell = "-" + "1" * 2_000_000 + "a"  # a pattern that backtracks would take a day over it
    assert write_rows(Path("out.csv"), [{"text": cell}]).read_text().split()[1] == f'"\'{cell}"'


def test_a_full_temporary_folder_is_named_with_a_way_out(monkeypatch):
    def fill_the_disk(checkpoint, out):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(export, "export", fill_the_disk)
    with pytest.raises(RunError, match=r"is full\. Set the variable TMPDIR"):
        predicted(CHECKPOINT, ["w1"])
