"""Every shell and Python example of the manual, run in the order of its page."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import manual, readers_desk, stand_in_hub
from helpers.manual import PAGES, ROOT, examples_of
from helpers.processes import command, summary
from simulated_gpu.install import wheels_folder

SMALLER = (
    " trainer.num_nodes=1 trainer.devices=2 trainer.max_steps=3 model.optim.sched.warmup_steps=1"
    " model.num_layers=2 model.hidden_size=128 model.ffn_hidden_size=64 model.vocab_size=512"
    " data.seq_length=32 data.global_batch_size=4"
)
CORPUS = "'data.train_dir=corpus/*.txt' data.tokenizer.type=my-tokenizer"

# What is too large for a test, and what runs in its place. All else runs as it is written.
SHRUNK = {
    "README": {
        "./train.sh    #": "./train.sh trainer.max_steps=2 #",
        "./test.sh  ": "./test.sh tests/unit/utils/test_files.py ",
    },
    "tutorial": {"~/first-run": "first-run", "max_steps: 600": "max_steps: 80"},
    "recipes": {
        CORPUS: f"{CORPUS} parallel=tp2 {SMALLER}",
        "train cooldown ": "train cooldown data.seq_length=16 model.num_layers=1 ",
    },
    "config": {"./train.sh -m": "./train.sh -m trainer.max_steps=2 parallel=single"},
    "data": {" data.tokenizer.": " trainer.max_steps=2 data.seq_length=32 data.tokenizer."},
    "runs": {"val_check_interval=100": "val_check_interval=1"},
    "commands": {'    "task":': '    "compile": {"enabled": False},\n    "task":'},
    "parallelism": {
        "seq_length=32768": "seq_length=256",
        "expert_model_parallel_size=8": f"expert_model_parallel_size=2 {SMALLER}",
        "trainer.devices=8 parallel=auto": "trainer.devices=2 parallel=auto",
        "=8 distributed_strategy.zero_stage=3": "=4 distributed_strategy.zero_stage=3",
        "zero_shard_size=4": "zero_shard_size=2",
        # Otherwise all but the first would find the run finished.
        "train my.yaml": "train my.yaml name=run$RANDOM",
    },
    "clusters": {
        "NNODES=8": "NNODES=1",
        "min_nodes=6": "min_nodes=1",
        "--nnodes=6:8 --nproc-per-node=8": "--nnodes=1:1 --nproc-per-node=2",
        "first-node": "127.0.0.1",
        "my.yaml parallel=auto": "my.yaml parallel=auto compile.enabled=false",
        "venv.sh ray": "venv.sh dev,ray,s3",
    },
    "devices": {
        "host0,host1,host2,host3": "127.0.0.1",
        "./train.sh ": "./train.sh trainer.max_steps=2 ",
    },
    "migration": {
        "nxdt.yaml ./train.sh trainer.devices=8": "nxdt.yaml ./train.sh trainer.devices=2"
    },
    "benchmarks": {"benchmarks/ranks.py": f"{ROOT}/benchmarks/ranks.py --ranks 64"},
    "architecture": {"tests/unit/config ": "tests/unit/config/test_parse.py "},
}
QUICK_PAGES = ("README",)


def runnable(page):
    return [example for example in examples_of(page) if example.language in ("sh", "python")]


def shrunk(page):
    examples = examples_of(page)
    for large, small in SHRUNK.get(page, {}).items():
        assert any(large in example.code for example in examples), f"{page} lacks {large}"
        examples = [
            example._replace(code=example.code.replace(large, small)) for example in examples
        ]
    return examples


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with stand_in_hub.serving(folder / "home") as hub:
        readers_desk.publish(hub, folder)
        yield hub, folder


@pytest.fixture
def desk(published):
    """The environment of a reader who has the files that the examples name."""
    hub, folder = published
    programs = readers_desk.furnish(folder)
    path = [str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]
    return os.environ | {
        "PATH": os.pathsep.join(path),
        # A request for any other host ends at the stand-in, which refuses it.
        "HTTP_PROXY": hub.url,
        "HTTPS_PROXY": hub.url,
    }


def pages_with_examples():
    for page in filter(runnable, PAGES):
        yield pytest.param(page, marks=() if page in QUICK_PAGES else pytest.mark.slow)


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_a_pages_examples_run(page, desk):
    if "scripts/simulate_gpus.sh" in PAGES[page].read_text():
        wheels_folder()  # since the examples themselves reach no network
    reader = [sys.executable, "-P", manual.__file__, json.dumps(shrunk(page))]
    result = subprocess.run(reader, env=desk, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode == 0, result.stdout.decode()[-6000:]


@pytest.mark.parametrize("page", PAGES)
def test_no_example_escapes_the_test(page):
    languages = {example.language for example in shrunk(page)}
    assert languages <= {"sh", "python", "yaml", "json", "csv", "text"}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "metric"), [("WithPrecision", "precision"), ("Smoothed", "f1")])
def test_the_tasks_that_the_manual_defines_train(task, metric):
    code = [example.code for example in runnable("extending") if example.language == "python"]
    Path("tasks.py").write_text("\n".join(code))
    command(
        "train",
        ROOT / "examples/ordinal.yaml",
        "~task",
        f"task={{_target_:tasks.py:{task}}}",
        f"data.train_dir={ROOT}/examples/reviews.csv",
        "data.label_column=stars",
        "trainer.max_steps=2",
        "compile.enabled=false",
        "exp_manager.explicit_log_dir=run",
    )
    assert 0 <= summary("run")[f"val_{metric}"] <= 1
