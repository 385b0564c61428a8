"""Checkpoints on S3: stale ranks, literal names, refused deletes and saves that were cut off."""

import json
import logging
import os
from pathlib import Path

import pytest
import s3fs
from botocore.exceptions import ClientError
from helpers.one_device import run_of
from s3fs.errors import translate_boto_error

from loomtrain.checkpoint.manager import CheckpointManager
from loomtrain.checkpoint.meta import TrainState
from loomtrain.collectives.group import ALONE
from loomtrain.config.schema import Checkpointing
from loomtrain.interop.base_model import base_opener
from loomtrain.resolve.tasks import validation_metrics
from loomtrain.run.saving import Lineage, snapshot
from loomtrain.utils.fencing import Fence
from loomtrain.utils.storage import Folder

ONLY_THE_NEWEST = Checkpointing(save_top_k=0, save_last_k=1)
KEEP_ALL = Checkpointing(save_top_k=-1)


class Ended(BaseException):
    """Stands for the end of a rank's process."""


@pytest.fixture
def fence(monkeypatch):
    def end(status):
        raise Ended

    monkeypatch.setattr(os, "_exit", end)
    Path("token").write_text("first")
    held = Fence()
    held.hold(Path("token").absolute(), "first")
    return held


@pytest.fixture
def before_calls(monkeypatch):
    """Return a function that installs `hook(method, arguments)`, called before each request."""

    def install(hook):
        call = s3fs.S3FileSystem._call_s3

        async def hooked(system, method, *positional, **arguments):
            hook(method, arguments)
            return await call(system, method, *positional, **arguments)

        monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", hooked)
        s3fs.S3FileSystem.clear_instance_cache()

    return install


def refusal(code):
    return translate_boto_error(ClientError({"Error": {"Code": code, "Message": code}}, "any"))


def take_over(s3):
    Path("token").write_text("second")
    s3.pipe("bucket/step-1/rank-0.bin", b"fresh")


def test_a_rank_that_wakes_in_a_write_leaves_its_successors_file(s3, fence):
    def chunks():
        yield b"stale"
        take_over(s3)

    with pytest.raises(Ended):
        Folder("s3://bucket/step-1", fence).write("rank-0.bin", chunks)
    assert s3.cat("bucket/step-1/rank-0.bin") == b"fresh"


def test_a_rank_that_freezes_after_its_last_look_leaves_its_successors_file(s3, fence, monkeypatch):
    commit = s3fs.core.S3File.commit

    def late_commit(file):
        take_over(s3)
        commit(file)

    monkeypatch.setattr(s3fs.core.S3File, "commit", late_commit)
    with pytest.raises(Ended):
        Folder("s3://bucket/step-1", fence).write_bytes("rank-0.bin", b"stale")
    assert s3.cat("bucket/step-1/rank-0.bin") == b"fresh"


def test_a_rank_that_wakes_in_a_delete_leaves_its_successors_file(s3, fence, before_calls):
    s3.pipe("bucket/step-1/rank-0.bin", b"fresh")
    before_calls(lambda method, arguments: Path("token").write_text("second"))
    with pytest.raises(Ended):
        Folder("s3://bucket/step-1", fence).remove()
    assert s3.cat("bucket/step-1/rank-0.bin") == b"fresh"


def test_the_current_rank_replaces_a_file(s3, fence):
    s3.pipe("bucket/step-1/rank-0.bin", b"stale")
    Folder("s3://bucket/step-1", fence).write_bytes("rank-0.bin", b"fresh")
    assert s3.cat("bucket/step-1/rank-0.bin") == b"fresh"
    assert not s3.list_multipart_uploads("bucket")


def test_a_store_without_conditional_writes_is_written_to(s3, before_calls):
    def refuse_conditions(method, arguments):
        if "IfNoneMatch" in arguments:
            raise refusal("NotImplemented")

    before_calls(refuse_conditions)
    Folder("s3://bucket").write_bytes("file", b"content")
    assert s3.cat("bucket/file") == b"content"


def test_a_write_that_fails_leaves_no_part_of_its_file(s3):
    def chunks():
        yield b"half"
        raise MemoryError

    with pytest.raises(MemoryError):
        Folder("s3://bucket").write("file", chunks)
    assert not s3.find("bucket")
    assert not s3.list_multipart_uploads("bucket")


def test_a_delete_removes_only_what_it_names(s3):
    bystanders = ["bucket/run1/step-1/a", "bucket/run[1]/step-10/a"]
    for key in (*bystanders, "bucket/run[1]/step-1/a", "bucket/run[1]/step-1/sub/*"):
        s3.pipe_file(key, b"content")
    Folder("s3://bucket/run[1]/step-1").remove()
    assert s3.find("bucket") == bystanders


def test_a_move_takes_only_what_it_names(s3):
    s3.pipe_file("bucket/run1/step-1/a", b"other")
    s3.pipe_file("bucket/run[1]/step-1/a", b"own")
    Folder("s3://bucket/run[1]/step-1").move(Folder("s3://bucket/run[1]/damaged"))
    contents = {key: s3.cat_file(key) for key in s3.find("bucket")}
    assert contents == {"bucket/run1/step-1/a": b"other", "bucket/run[1]/damaged/a": b"own"}


def test_a_local_delete_removes_only_what_it_names(tmp_path):
    for name in ("run1", "run[1]"):
        Folder(str(tmp_path / name)).write_bytes("a", b"content")
    Folder(str(tmp_path / "run[1]")).remove()
    assert Folder(str(tmp_path)).names() == ["run1"]


class Saves:
    def __init__(self, zoo, keep):
        self.run = run_of(zoo.config("llama"))
        self.root = Folder("s3://bucket/run")
        metrics = validation_metrics(self.run.config)
        self.manager = CheckpointManager(self.root, keep, ALONE, metrics, base_opener(None))

    def save(self, step):
        state = snapshot(self.run, TrainState(step), Lineage("this run"))
        self.manager.save(step, state, in_background=False)


def test_saves_that_were_cut_off_are_pruned(zoo, s3):
    saves = Saves(zoo, KEEP_ALL)
    saves.save(1)
    saves.save(2)
    s3.rm_file("bucket/run/step-2/manifest.json")
    s3.pipe("bucket/run/step-3/rank-7.bin", b"of a larger layout")
    saves.save(4)
    assert saves.root.names() == ["step-1", "step-4"]


def test_what_may_be_someone_elses_is_not_pruned(zoo, s3):
    others = {
        "bucket/run/step-1/notes.txt": b"mine",
        "bucket/run/step-1/rank-0.bin": b"weights",
        "bucket/run/step-2/state.json": json.dumps({"run_id": "another run"}).encode(),
        "bucket/run/step-9/rank-0.bin": b"of a later step",
    }
    s3.pipe(others)
    Saves(zoo, ONLY_THE_NEWEST).save(4)
    assert s3.cat(list(others)) == others


@pytest.fixture
def locked(before_calls):
    """The names that S3 refuses to delete. In a bulk delete it says so only in its answer."""
    names = {"state.json"}

    def refuse(method, arguments):
        if method == "delete_object" and Path(arguments["Key"]).name in names:
            raise refusal("AccessDenied")
        if method == "delete_objects":
            asked = arguments["Delete"]["Objects"]
            asked[:] = [entry for entry in asked if Path(entry["Key"]).name not in names]

    before_calls(refuse)
    return names


def test_a_refused_delete_is_told(zoo, s3, locked, caplog):
    saves = Saves(zoo, ONLY_THE_NEWEST)
    saves.save(1)
    with caplog.at_level(logging.INFO, "loomtrain"):
        saves.save(2)
    assert "could not be deleted: AccessDenied" in caplog.text


def test_a_refused_delete_is_tried_again_and_stops_no_resume(zoo, s3, locked):
    saves = Saves(zoo, ONLY_THE_NEWEST)
    saves.save(1)
    saves.save(2)
    saves.manager.refuse_foreign_folders()
    locked.clear()
    saves.save(3)
    assert saves.root.names() == ["step-3"]
