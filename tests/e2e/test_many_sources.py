"""A run of 200 labelled sources, under the usual limit on open files."""

import resource
from pathlib import Path

import pytest
from helpers.processes import Process, metrics, run_cli
from helpers.zoo import CLASSES, write_rows

pytestmark = pytest.mark.slow

SOURCES = 200


def run_with_1024_files(words):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    return run_cli(words)


@pytest.fixture
def words(zoo):
    """Return a config whose first two steps read every source."""
    sources = []
    for number in range(SOURCES):
        rows = [{"text": f"w{number // 50} w{number % 50}", "label": label} for label in CLASSES]
        sources.append(f"{{path:{write_rows(Path(f'{number}.jsonl'), rows)},weight:1}}")
    return [
        zoo.config("bert_masked"),
        "task=classification",
        f"data.train_dir=[{','.join(sources)}]",
        "data.val_dir=null",
        f"data.global_batch_size={SOURCES}",
        "data.micro_batch_size=100",
        "trainer.max_steps=2",
    ]


def test_it_can_be_previewed(words):
    result = Process(run_with_1024_files, ["preview", *words]).wait()
    assert f"all {SOURCES * len(CLASSES)} examples" in result.output


def test_it_trains_to_its_end(words):
    training = ["train", *words, "exp_manager.explicit_log_dir=run"]
    result = Process(run_with_1024_files, training).wait()
    assert result.status == 0, result.output
    assert len(metrics("run")) == 2
