import shutil
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

from loomtrain.checkpoint.claim import claimed, require_space
from loomtrain.errors import UserError
from loomtrain.utils.storage import Folder


def test_a_folder_is_refused_to_another_run_while_it_is_claimed(tmp_path):
    root = Folder(str(tmp_path / "shared"))
    with (
        claimed(root, {"run_dir": "first"}),
        pytest.raises(UserError, match="in use by the run in first"),
        claimed(root, {"run_dir": "second"}),
    ):
        pass


def test_a_claim_leaves_nothing_behind(tmp_path):
    with claimed(Folder(str(tmp_path / "shared")), {"run_dir": "first"}):
        pass
    assert list(Path("shared").iterdir()) == []


def test_a_store_that_ignores_deletes_is_refused(monkeypatch):
    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "rm_file", lambda *_, **__: None)
    with (
        pytest.raises(UserError, match="cannot be deleted"),
        claimed(Folder("memory://kept"), {"run_dir": None}),
    ):
        pass


@pytest.mark.parametrize(
    ("url", "free", "fits"),
    [
        ("not/made/yet", 99, False),
        ("not/made/yet", 100, True),
        ("not/made/yet", 0, True),  # as some network file systems always report
        ("memory://bucket", 1, True),
    ],
)
def test_whether_100_bytes_fit(monkeypatch, url, free, fits):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    try:
        require_space(Folder(url), 100, "A checkpoint", "Free some.")
    except UserError:
        assert not fits
    else:
        assert fits
