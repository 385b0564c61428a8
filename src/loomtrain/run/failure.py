"""The summary and the report of a run whose ranks ended before they could write them."""

from filelock import FileLock

from loomtrain.config.run_settings import secrets_of
from loomtrain.config.secrets import redacted
from loomtrain.errors import Interrupted
from loomtrain.run.directory import RunDirectory
from loomtrain.run.records import Record
from loomtrain.run.report import write_run_report
from loomtrain.run.stored import settings_in
from loomtrain.run.summary import Status, Summary


def record_failure(
    directory: RunDirectory, error: Exception, ranks_are_gone: bool, is_first: bool
) -> None:
    """Write the summary, the log's last line and the report, if the run began and has no summary.

    Raise an OSError if the directory is another job's by now, or another node has told the story.
    """
    has_begun = settings_in(directory.path) is not None
    if not has_begun or directory.status() != "failed":
        return
    if ranks_are_gone:
        with FileLock(directory.lock_file, timeout=0):
            pass  # whoever holds it is not of this job

    latest: Record = {}
    for record in directory.records():
        latest |= record
    step = latest.pop("global_step", 0)
    status: Status = "interrupted" if isinstance(error, Interrupted) else "failed"
    message = redacted(str(error), secrets_of(directory.config))
    summary = Summary(status, step, metrics=latest, error=message)

    # Each side of a broken network blames the other, so the first node's account replaces others'.
    directory.write_summary(summary, replace=is_first)
    with directory.transcript.open("a", encoding="utf-8") as transcript:
        transcript.write(f"{message}\n")
    write_run_report(directory, summary)
