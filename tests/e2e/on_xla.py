"""One rank of real torch-xla, on its CPU device, against the CPU.

scripts/test_xla.sh runs this in its own environment. It is no part of the suite, whose environment
must not hold torch-xla: Lightning would import it into every test.
"""

import os

# Without the last two, torch-xla looks for a cloud's metadata server when it is imported.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4-8")

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.faults import callbacks
from helpers.oracle import assert_rounding
from helpers.processes import metrics, summary
from pytorch_lightning import Callback
from safetensors.torch import load_file

XLA = "trainer.accelerator=xla"
EVENTFUL = (
    "model.num_layers=1",
    "trainer.max_steps=8",  # an epoch is three steps, of which the last is short
    "trainer.val_check_interval=2",
    "exp_manager.checkpoint_callback_params.every_n_train_steps=2",
    "exp_manager.checkpoint_callback_params.save_top_k=-1",
    "data.shuffle=true",
    "data.micro_batch_size=4",
    "model.optim.sched.name=LinearAnnealingWithWarmUp",
    "model.optim.sched.warmup_steps=4",
)


class Counters(Callback):
    """Notes for each step the graphs so far, the operators that fell back, and its reads."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, module, *_):
        self.reads = self.count("TransferFromDeviceTime")

    def on_train_batch_end(self, trainer, module, *_):
        from torch_xla.debug import metrics

        fallbacks = [name for name in metrics.counter_names() if name.startswith("aten::")]
        self.steps.append(
            [
                self.count("CompileTime"),
                fallbacks,
                self.count("TransferFromDeviceTime") - self.reads,
            ]
        )

    def on_fit_end(self, trainer, module):
        Path("counters.json").write_text(json.dumps(self.steps))

    def count(self, name):
        from torch_xla.debug import metrics

        return (metrics.metric_data(name) or [0])[0]


def train(*words):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run(
        [sys.executable, "-m", "loomtrain", "train", *map(str, words)], check=True, env=env
    )


def losses(run):
    return [
        line[key]
        for key in ("reduced_train_loss", "gradient_norm", "val_loss")
        for line in metrics(run, key)
    ]


@pytest.mark.parametrize("name", ["llama_tied", "roberta_masked"])
def test_one_rank_trains_saves_resumes_and_exports_as_the_cpu_does(zoo, name):
    words = zoo.config(name), *EVENTFUL
    train(*words, "exp_manager.explicit_log_dir=cpu")
    train(*words, XLA, "exp_manager.explicit_log_dir=xla", callbacks("e2e.on_xla.Counters"))
    assert summary("xla")["device"] == "xla" and len(metrics("xla")) == 8
    assert losses("xla") == pytest.approx(losses("cpu"), rel=1e-4)
    assert_rounding(
        load_file("xla/model/model.safetensors"), load_file("cpu/model/model.safetensors")
    )

    graphs, fallbacks, reads = zip(*json.loads(Path("counters.json").read_text()), strict=True)
    worst = max(
        abs(on_xla / on_cpu - 1)
        for on_xla, on_cpu in zip(losses("xla"), losses("cpu"), strict=True)
    )
    print(f"{name}: graphs by step {graphs}, reads by step {reads}, largest difference {worst:.1e}")
    assert summary("xla")["graphs_compiled"] == graphs[2] > 0
    assert not fallbacks[-1]
    assert set(reads[1:]) == {1}  # the step's figures, after the update

    train(
        *words,
        XLA,
        "exp_manager.explicit_log_dir=rest",
        "exp_manager.resume_from_checkpoint=xla/checkpoints/step-4",
    )
    assert [line["global_step"] for line in metrics("rest")] == [5, 6, 7, 8]
    assert_rounding(
        load_file("rest/model/model.safetensors"), load_file("cpu/model/model.safetensors")
    )


def test_activation_checkpointing_keeps_the_dropout_masks(zoo):
    words = (
        zoo.config("bert_classes"),
        XLA,
        "model.num_layers=1",
        "model.dropout=0.3",
        "trainer.max_steps=4",
    )
    train(*words, "exp_manager.explicit_log_dir=kept", callbacks("e2e.on_xla.Counters"))
    graphs = [step[0] for step in json.loads(Path("counters.json").read_text())]
    train(
        *words,
        "exp_manager.explicit_log_dir=again",
        "model.activations_checkpoint_granularity=full",
    )
    assert losses("again") == pytest.approx(losses("kept"), rel=1e-4) and graphs[-1] == graphs[2]


MEET = """
import os
import torch_xla.distributed.xla_backend
from loomtrain.launch import rendezvous
from loomtrain.launch.environment import NodeEnv

[rank_env] = NodeEnv().rank_envs(1)
os.environ.update(rank_env.variables(), TORCHELASTIC_RUN_ID="loomtrain")
store = rendezvous.connect("xla", rank_env, rendezvous.XLA_URL, 60)
served = rendezvous.serve_store(rank_env.address, rank_env.port)
keys_before = served.num_keys()
store.set("new", "")
store.get("new")
assert served.num_keys() == keys_before + 1
rendezvous.disconnect(store, rank_env)
"""


def test_the_rendezvous_for_tpus_joins_the_store_that_the_first_rank_serves():
    subprocess.run([sys.executable, "-c", MEET], check=True)
