"""The run directory's small files, and who may write them."""

import json
import os
from pathlib import Path

import pytest

from loomtrain import load_config
from loomtrain.collectives.group import ALONE
from loomtrain.errors import Interrupted, RunError, UserError
from loomtrain.interop.hf.shared_folder import write_together
from loomtrain.run.directory import RunDirectory
from loomtrain.run.failure import record_failure
from loomtrain.run.report import write_run_report
from loomtrain.run.sole_writer import JOB_VARIABLE, sole_writer
from loomtrain.run.summary import Summary
from loomtrain.specs.data_choices import DataChoices


def new_directory():
    return RunDirectory(load_config(overrides=["exp_manager.explicit_log_dir=run"]))


def begin(directory, step=0):
    directory.path.mkdir(exist_ok=True)
    directory.begin(step, validated=False, layout="DP1", choices=DataChoices())


@pytest.fixture
def directory():
    """That of a run which has trained three steps."""
    directory = new_directory()
    begin(directory)
    for step in (1, 2, 3):
        directory.record({"global_step": step, "step_seconds": 100.0})
    return directory


def test_a_resume_forgets_the_metrics_of_later_steps(directory):
    begin(directory, step=1)
    assert [record["global_step"] for record in directory.records()] == [1]


def test_a_resume_of_an_unfinished_run_is_a_restart_with_its_cost(directory):
    begin(directory, step=1)
    [restart] = directory.restarts()
    assert (restart.step, restart.steps_lost) == (1, 2)
    assert 200 <= restart.seconds < 300


def test_a_resume_after_a_stop_that_was_asked_for_is_no_restart(directory):
    directory.write_summary(Summary("interrupted", 3))
    begin(directory, step=3)
    assert directory.restarts() == []


def test_the_time_of_a_run_includes_that_of_a_job_which_was_stopped(directory):
    directory.write_summary(Summary("interrupted", 3, seconds=500.0))
    resumed = new_directory()
    begin(resumed, step=3)
    assert 500 <= resumed.seconds_so_far() < 560


def test_the_time_of_a_run_includes_the_steps_of_each_job_that_was_killed(directory):
    begin(directory, step=1)
    directory.record({"global_step": 2, "step_seconds": 100.0})
    resumed = new_directory()
    begin(resumed, step=2)
    assert 400 <= resumed.seconds_so_far() < 460


def test_continuing_a_finished_run_is_no_restart(directory):
    directory.write_summary(Summary("finished", 3))
    begin(directory, step=3)
    assert directory.restarts() == []


def test_continuing_a_finished_run_keeps_its_summary_under_its_step(directory):
    directory.write_summary(Summary("finished", 3))
    written = Path("run/summary.json").read_bytes()
    begin(directory, step=3)
    assert Path("run/summary-step-3.json").read_bytes() == written
    assert (directory.summary(), directory.finished_steps()) == (None, [3])


def test_no_earlier_export_takes_the_name_of_another(directory):
    Path("run/summary-step-3.json").write_text(json.dumps(Summary("finished", 3).to_json()))
    for text in ("first", "second", "third"):
        directory.model.mkdir()
        (directory.model / "file").write_text(text)
        directory.keep_earlier_exports()
    kept = {path.parent.name: path.read_text() for path in Path("run").glob("model*/file")}
    assert kept == {
        "model-step-3": "first",
        "model-earlier-1": "second",
        "model-earlier-2": "third",
    }


@pytest.mark.parametrize(
    ("error", "status"), [(RunError("why"), "failed"), (Interrupted("why"), "interrupted")]
)
def test_a_failure_is_summarized_with_the_latest_metrics(directory, error, status):
    record_failure(directory, error, ranks_are_gone=True, is_first=True)
    assert json.loads(Path("run/summary.json").read_text()) == {
        "status": status,
        "global_step": 3,
        "step_seconds": 100.0,
        "error": "why",
    }


def test_the_first_nodes_account_of_a_failure_is_the_one_that_stays(directory):
    record_failure(directory, RunError("second node"), ranks_are_gone=True, is_first=False)
    record_failure(directory, RunError("first node"), ranks_are_gone=True, is_first=True)
    with pytest.raises(FileExistsError):
        record_failure(directory, RunError("third node"), ranks_are_gone=True, is_first=False)
    assert directory.summary().error == "first node"


def test_a_failure_is_not_recorded_in_another_jobs_directory(directory):
    with new_directory().lock(), pytest.raises(TimeoutError):
        record_failure(directory, RunError("why"), ranks_are_gone=True, is_first=True)
    assert directory.summary() is None


@pytest.mark.parametrize(("error", "stays"), [(UserError, False), (RunError, True)])
def test_the_token_stays_only_if_a_rank_may_still_wake(directory, error, stays):
    with pytest.raises(error), sole_writer(directory, ALONE):
        raise error
    assert Path("run/.attempt").exists() is stays


def test_a_restart_of_the_same_job_takes_a_lock_that_is_still_held(directory, monkeypatch):
    monkeypatch.setenv(JOB_VARIABLE, "job")
    Path("run/.attempt").write_text("earlier-token job")
    with new_directory().lock(), sole_writer(directory, ALONE):
        assert "earlier-token" not in Path("run/.attempt").read_text()


class Exited(BaseException):
    """Stands for `os._exit`."""


def export_a_file(directory):
    def write(folder):
        (folder / "file").touch()

    write_together(directory.model, lambda: [write], ALONE, directory.fence)


WRITES = {
    "start": begin,
    "metrics": lambda directory: directory.record({"global_step": 4}),
    "summary": lambda directory: directory.write_summary(Summary("finished", 3)),
    "report": lambda directory: write_run_report(directory, Summary("finished", 3)),
    "renaming": lambda directory: directory.keep_earlier_exports(),
    "export": export_a_file,
    "save": lambda directory: (directory.checkpoint_folder / "step-4").write("file", list),
    "delete": lambda directory: (directory.checkpoint_folder / "step-3").remove(),
    "move": lambda directory: (directory.checkpoint_folder / "step-3").move(directory.folder / "x"),
    "weights": lambda directory: directory.weights_folder.write("file", list),
}


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path("run").rglob("*")}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_stale_rank_exits_in_place_of_any_write(directory, monkeypatch, write):
    def exit_process(status):
        raise Exited

    monkeypatch.setattr(os, "_exit", exit_process)
    Path("run/checkpoints/step-3").mkdir(parents=True)
    Path("run/model/subfolder").mkdir(parents=True)
    token_file = Path("run/.attempt")
    token_file.write_text("a later attempt's token")
    directory.fence.hold(token_file, "this rank's token")

    before = contents()
    with pytest.raises(Exited):
        write(directory)
    assert contents() == before


@pytest.mark.parametrize("name", ["starts.jsonl", ".attempt"])
def test_a_full_disk_is_reported_with_the_path(directory, name, monkeypatch):
    real_open = Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        is_written = path.name == name and mode[0] != "r"
        return real_open(Path("/dev/full") if is_written else path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    with pytest.raises(OSError, match=f"run/{name}"), sole_writer(directory, ALONE):
        begin(directory, step=3)
