"""`loomtrain doctor`: it passes on sound ranks, and names a planted fault and how to avoid it."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers.processes import Process, command

from loomtrain import cli
from loomtrain.checkpoint.checkpoint import Checkpoint
from loomtrain.collectives.shared_memory import SharedMemoryCollectives
from loomtrain.kernels import cpu_attention, cpu_dropout, native
from loomtrain.launch.environment import free_port
from loomtrain.models import lm_head
from loomtrain.parallel import expert_parallel

# Otherwise each run would build the attention kernel anew, and a CPU might have to emulate bf16.
QUICK = (
    "trainer.accelerator=cpu",
    "compile.enabled=false",
    "compile.cpu_attention=false",
    "precision=fp32",
)


def with_rows_reversed(sound, group, sent, received, rows):
    result = sound(group, sent, received, rows)
    return result.flip(0) if rows.is_floating_point() else result


def plant(fault):
    def wrap(owner, name, wrapper):
        sound = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **more: wrapper(sound, *arguments, **more))

    if fault == "all-gather":
        wrap(
            SharedMemoryCollectives,
            "all_gather",
            lambda sound, self, parts: (sound(self, parts), parts.mul_(2)),
        )
    elif fault == "all-to-all":
        wrap(SharedMemoryCollectives, "all_to_all", lambda sound, *given: sound(*given).flip(0))
    elif fault == "uneven all-to-all":
        wrap(expert_parallel, "all_to_all", with_rows_reversed)
    elif fault == "crash":
        wrap(
            dist,
            "isend",
            lambda sound, *more: (
                os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else sound(*more)
            ),
        )
    elif fault == "hang":
        wrap(
            dist, "isend", lambda sound, *more: time.sleep(600) if dist.get_rank() else sound(*more)
        )
    elif fault == "dropout":
        wrap(cpu_dropout, "keep_mask", lambda sound, like, rate, *own: sound(like, rate / 2, *own))
    elif fault == "error":
        wrap(
            cpu_dropout,
            "dropout",
            lambda sound, *more, **_: {}["planted"] if dist.get_rank() else sound(*more),
        )
    elif fault == "attention":
        wrap(cpu_attention, "attention", lambda sound, *more: sound(*more[:5], False, more[6]))
    elif fault == "bf16":
        wrap(
            lm_head,
            "_chunks",
            lambda sound, x, head: sound(x.mul_(1 + (x.dtype == torch.bfloat16)), head),
        )
    elif fault == "optimizer":
        wrap(
            torch,
            "_fused_adamw_",
            lambda sound, *given, **more: sound(*given, **more | {"eps": 1e-6}),
        )
    elif fault == "resume":
        Checkpoint.restore_optimizer = lambda *_: None


def doctor_with(fault, words):
    plant(fault)
    with Path(f"stdout{os.environ.get('RANK', os.environ.get('NODE_RANK', 0))}").open("w") as file:
        os.dup2(file.fileno(), 1)
    return cli.main(["doctor", "--json", *words])


def doctor(*words, fault=None, envs=({},)):
    """The report, and its failed checks by name. There is a process for each of `envs`."""
    results = [
        each.wait(1800) for each in [Process(doctor_with, fault, words, env=env) for env in envs]
    ]
    text = "".join(Path(f"stdout{index}").read_text() for index in range(len(envs)))
    report = json.loads(text or sys.exit(results[0].output))
    failed = {check["name"]: check for check in report["checks"] if not check["passed"]}
    assert {each.status for each in results} == {int(bool(failed))}, results[0].output
    assert all(f"FAILED  {name}\n" in results[0].output for name in failed)
    return report, failed


def names(report):
    return {check["name"] for check in report["checks"]}


def meeting():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def test_three_sound_ranks_pass_and_leave_nothing():
    for name in ("tmp", "home"):
        Path(name).mkdir()
    home = {
        "LOOMTRAIN_CACHE": str(Path("home/cache").absolute()),
        "TMPDIR": str(Path("tmp").absolute()),
    }
    words = (
        "trainer.devices=3",
        "precision=mixed_precision",
        "exp_manager.checkpoint_dir=home/new/checkpoints",
    )
    report, failed = doctor(*QUICK, *words, envs=[home])
    assert not failed and report["passed"] and report["versions"]["torch"] == torch.__version__
    assert names(report) >= {
        "all-reduce",
        "all-gather",
        "reduce-scatter",
        "all-to-all",
        "send and receive",
        "save and resume",
        "training on DP3 with ZeRO-2, bf16",
        "training on DP3 with ZeRO-3, fp32",
    }
    assert names(report) >= {
        "attention with dropout, bf16",
        "LM head, fp32",
        "optimizer",
        "training on PP3, bf16",
    }
    assert 0 < report["host_seconds_per_block"] < 1
    links = report["link_bytes_per_second"]
    assert (
        report["matmul_flops"] > 0 and links["within_node"] > 0 and links["between_nodes"] is None
    )
    assert not [
        *Path("tmp").iterdir(),
        *Path("home").iterdir(),
        *Path().glob(".loomtrain*"),
        *Path().glob("runs"),
    ]


@pytest.mark.slow
def test_two_nodes_of_two_ranks_measure_both_links():
    shared = meeting() | {"NNODES": "2"}
    report, failed = doctor(
        *QUICK, "trainer.devices=2", envs=[shared | {"NODE_RANK": node} for node in "01"]
    )
    assert not failed and min(report["link_bytes_per_second"].values()) > 0
    assert names(report) >= {
        "training on DP4, fp32",
        "training on DP2 x TP2, fp32",
        "training on DP2 x PP2, fp32",
    }


def test_under_a_launcher_one_ranks_error_does_not_stop_the_other_checks():
    shared = meeting() | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    report, failed = doctor(
        *QUICK, fault="error", envs=[shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    )
    assert list(failed) == ["dropout, fp32"] and report["matmul_flops"] > 0
    assert (
        "On rank 1" in failed["dropout, fp32"]["detail"]
        and "planted" in failed["dropout, fp32"]["detail"]
    )


@pytest.mark.slow
def test_under_a_launcher_a_crash_is_still_named():
    shared = meeting() | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [
        Process(doctor_with, "crash", QUICK, env=shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    first, _ = (each.wait() for each in ranks)
    last = json.loads(Path("stdout0").read_text())["checks"][-1]
    assert first.status == 1 and (last["name"], last["passed"]) == ("send and receive", False)
    assert "remaining checks did not run" in first.output


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "words", "part", "advice"),
    [
        ("crash", "trainer.devices=2", "send and receive", "trainer.portable=true"),
        ("dropout", "", "attention with dropout, fp32", "model.dropout=0"),
        slow("optimizer", "", "optimizer", "trainer.portable=true"),
        slow("all-gather", "trainer.devices=2", "all-gather", "trainer.portable=true"),
        slow(
            "hang",
            "trainer.devices=2 trainer.hang_timeout=10",
            "send and receive",
            "trainer.portable=true",
        ),
        slow("bf16", "precision=mixed_precision", "LM head, bf16", "precision=fp32"),
        slow(
            "attention",
            "compile.cpu_attention=true",
            "attention, fp32",
            "compile.cpu_attention=false",
        ),
    ],
)
def test_a_fault_is_named_and_the_advice_avoids_it(fault, words, part, advice):
    if fault == "attention" and not native.supported():
        pytest.skip("this CPU does not use loomtrain's kernel")
    report, failed = doctor(*QUICK, *words.split(), fault=fault)
    if fault == "attention" and part not in failed:  # with AVX-512 it is used only under dropout
        part = "attention with dropout, fp32"
    assert next(iter(failed)) == part
    assert failed[part]["avoid"] == advice and report["matmul_flops"] > 0
    assert not doctor(*QUICK, *words.split(), advice, fault=fault)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "training"),
    [
        ("all-to-all", "training on CP2, fp32"),
        ("uneven all-to-all", "training on DP2 with EP2, fp32"),
    ],
)
def test_a_wrong_exchange_fails_its_check_and_the_layout_that_uses_it(fault, training):
    _, failed = doctor(*QUICK, "trainer.devices=2", fault=fault)
    assert list(failed) == ["all-to-all", training]


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_fails():
    Path("file").touch()
    _, failed = doctor(*QUICK, "exp_manager.checkpoint_dir=file/checkpoints")
    assert (
        list(failed) == ["save and resume"]
        and "exp_manager.checkpoint_dir" in failed["save and resume"]["avoid"]
    )


@pytest.mark.slow
def test_a_resume_that_loses_state_fails():
    _, failed = doctor(*QUICK, "exp_manager.checkpoint_dir=folder", fault="resume")
    assert (
        list(failed) == ["save and resume"]
        and "came back changed" in failed["save and resume"]["detail"]
    )


def test_a_missing_device_is_a_failed_check():
    _, failed = doctor("trainer.accelerator=cuda", envs=[{"CUDA_VISIBLE_DEVICES": ""}])
    assert "CUDA cannot be used" in failed["start-up"]["detail"]
    assert failed["start-up"]["avoid"] == "trainer.accelerator=cpu"


@pytest.mark.parametrize(
    ("word", "advice"), [("trainer.devicez=2", "trainer.devices"), ("my.yaml", "loomtrain verify")]
)
def test_a_wrong_argument_is_a_mistake_and_no_failed_check(word, advice):
    assert advice in command("doctor", word, status=2)


@pytest.mark.slow
def test_a_compiled_run_passes():
    words = (
        "trainer.accelerator=cpu",
        "trainer.devices=2",
        "precision=mixed_precision",
        "trainer.hang_timeout=900",
    )
    report, failed = doctor(*words)
    assert not failed and names(report) >= {
        "compiled training on TP2, fp32",
        "compiled training on TP2, bf16",
    }


@pytest.mark.slow
def test_without_a_compiler_the_silent_fallbacks_fail_and_the_advice_avoids_them():
    def failures(*more):  # in a new interpreter, since torch reads CXX when it is imported
        words = (
            sys.executable,
            "-m",
            "loomtrain",
            "doctor",
            "--json",
            "trainer.accelerator=cpu",
            "precision=fp32",
            *more,
        )
        result = subprocess.run(
            words, env=os.environ | {"CXX": "/bin/false"}, stdout=subprocess.PIPE
        )
        return {
            check["name"]: check
            for check in json.loads(result.stdout)["checks"]
            if not check["passed"]
        }

    failed = failures()
    assert failed["compiled training on one device, fp32"]["detail"] == "the blocks ran uncompiled"
    assert ("attention, fp32" in failed) == native.supported()
    assert not failures(*{check["avoid"] for check in failed.values()})
