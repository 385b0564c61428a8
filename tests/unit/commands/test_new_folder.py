"""An export replaces nothing of the user's, and appears only when it is whole."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from loomtrain.commands.new_folder import draft_for, require_new
from loomtrain.errors import UserError

OUT = Path("parent/out")


def write_model(folder):
    folder.mkdir()
    (folder / "config.json").touch()
    (folder / "model.safetensors").touch()


def files():
    return sorted(str(path) for path in Path("parent").rglob("*"))


@pytest.mark.parametrize("in_the_way", ["out", "out/.hidden"])
def test_a_path_with_anything_in_it_is_refused(in_the_way):
    Path(in_the_way).parent.mkdir(exist_ok=True)
    Path(in_the_way).touch()
    with pytest.raises(UserError, match="not empty"):
        require_new(Path("out"))


def test_a_draft_becomes_the_folder():
    with draft_for(OUT) as draft:
        write_model(draft)
    assert files() == ["parent/out", "parent/out/config.json", "parent/out/model.safetensors"]


def test_an_empty_folder_is_filled_and_not_replaced():
    OUT.mkdir(parents=True)
    inode = OUT.stat().st_ino
    with draft_for(OUT) as draft:
        write_model(draft)
    assert OUT.stat().st_ino == inode
    assert files() == ["parent/out", "parent/out/config.json", "parent/out/model.safetensors"]


def test_a_failed_draft_leaves_nothing():
    with pytest.raises(OSError, match="full"), draft_for(OUT) as draft:
        write_model(draft)
        raise OSError("The disk is full.")
    assert files() == []


def test_what_appears_meanwhile_is_kept():
    with pytest.raises(UserError, match="Something else"), draft_for(OUT) as draft:
        write_model(draft)
        OUT.mkdir()
        (OUT / "config.json").write_text("the user's")
    assert (OUT / "config.json").read_text() == "the user's"


# It sends itself a signal: while it writes, or once it has moved one file into the folder.
KILLED_EXPORT = """
import os, sys
from pathlib import Path
from loomtrain.commands.new_folder import draft_for

out, number, moment = sys.argv[1:]
plain_rename = Path.rename

def rename_and_die(path, target):
    Path.rename = plain_rename
    plain_rename(path, target)
    os.kill(os.getpid(), int(number))

with draft_for(Path(out)) as draft:
    draft.mkdir()
    (draft / "config.json").touch()
    (draft / "model.safetensors").touch()
    if moment == "writing":
        os.kill(os.getpid(), int(number))
    Path.rename = rename_and_die
"""


def kill_an_export(number, moment):
    words = [sys.executable, "-c", KILLED_EXPORT, OUT, str(int(number)), moment]
    assert subprocess.run(words, check=False).returncode in (-number, 128 + number)


@pytest.mark.parametrize(
    ("existed", "moment"), [(False, "writing"), (True, "writing"), (True, "moving")]
)
def test_the_next_export_removes_what_a_killed_one_has_left(existed, moment):
    if existed:
        OUT.mkdir(parents=True)
    kill_an_export(signal.SIGKILL, moment)
    assert any(name.endswith("model.safetensors") for name in files())

    require_new(OUT)
    assert files() == (["parent/out"] if existed else [])


def test_a_terminated_export_leaves_nothing():
    kill_an_export(signal.SIGTERM, "writing")
    assert files() == []


def test_a_file_that_the_user_has_replaced_since_the_kill_is_kept():
    OUT.mkdir(parents=True)
    kill_an_export(signal.SIGKILL, "moving")
    (OUT / "model.safetensors").write_text("the user's")
    with pytest.raises(UserError, match="not empty"):
        require_new(OUT)
    assert (OUT / "model.safetensors").read_text() == "the user's"


def test_the_draft_of_a_running_export_is_kept():
    with draft_for(OUT) as draft:
        write_model(draft)
        require_new(OUT)
    assert (OUT / "model.safetensors").exists()
