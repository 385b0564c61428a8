"""Training on stand-ins for the vendors' plug-ins, which enforce their documented rules.

No real device is involved.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.machines import GAUDI2, TPU_V4, TPU_V5P, TRN1, TRN2
from helpers.processes import ROOT, command, metrics, summary
from helpers.zoo import write_rows

from loomtrain.launch.environment import free_port

FAKE_VENDORS = ROOT / "tests/helpers/fake_vendors"
# The files and the packages of a machine with each device.
MACHINES = {
    "neuron": (TRN2, {"torch-neuronx": "2.14.0"}),
    "hpu": (GAUDI2, {"habana-torch-plugin": "1.24.0"}),
    "tpu": (TPU_V5P, {"torch-tpu": "0.2.0"}),
    "xla_tpu": (TPU_V4, {"torch-xla": "2.9.0"}),
    "xla": (TRN1, {"torch-neuronx": "2.9.0.2", "neuronx-distributed": "0.15.0"}),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def start_on_fake_vendor(*arguments, **variables):
    python_path = f"{Path('site').absolute()}:{FAKE_VENDORS}"
    return subprocess.Popen(
        [sys.executable, FAKE_VENDORS / "command.py", *arguments, "trainer.accelerator=auto"],
        env=os.environ | {"PYTHONPATH": python_path} | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def calls_of_rank(rank):
    """Return the last value of everything that the plug-in noted in a rank."""
    calls = {}
    for line in Path("calls.jsonl").read_text().splitlines():
        noted_in, what, value = json.loads(line)
        if noted_in == str(rank):
            calls[what] = value
    return calls


def figures_of(run):
    figures = []
    for key in ("reduced_train_loss", "gradient_norm", "val_loss"):
        figures += [record[key] for record in metrics(run, key)]
    return figures


@pytest.mark.parametrize(
    ("name", "layout", "place", "compiler", "cache_variable"),
    [
        ("neuron", "tp2", "neuron:1", "neuron", "TORCH_NEURONX_NEFF_CACHE_DIR"),
        slow("hpu", "dp2", "hpu", "hpu_backend", "PT_HPU_RECIPE_CACHE_CONFIG"),
        slow("tpu", "pp2", "tpu", "tpu", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"),
        slow("xla", "pp2", "cpu", None, "NEURON_COMPILE_CACHE_URL"),
    ],
)
def test_a_device_is_found_set_up_in_order_and_trains_as_the_cpu(
    zoo, machine, name, layout, place, compiler, cache_variable
):
    arguments = [
        "train",
        zoo.config("llama"),
        "model.num_layers=2",
        "trainer.max_steps=3",
        "neuron_rt_exec_timeout=100",
        "compiler_cache_url=graphs",
        "exp_manager.export_model=false",
    ]
    if name == "xla":  # long enough for the flash kernel
        arguments += [
            "data.seq_length=2048",
            "model.max_position_embeddings=2048",
            "data.global_batch_size=2",
            f"data.train_dir={write_rows(Path('rows.jsonl'), zoo.rows('llama')[2:])}",
            "data.val_dir=null",
        ]
    command(*arguments, "exp_manager.explicit_log_dir=cpu")
    machine(*MACHINES[name], name)
    arguments += [f"parallel={layout}", "compile.enabled=true", "exp_manager.explicit_log_dir=run"]
    output = output_of(start_on_fake_vendor(*arguments, XLA_DOWNCAST_BF16="1"))

    assert summary("run")["device"] == name
    assert figures_of("run") == pytest.approx(figures_of("cpu"), rel=1e-4)

    calls = calls_of_rank(1)
    variables = calls["environment"]
    assert calls["place"] == place
    assert calls.get("compiled") == compiler
    assert variables[cache_variable].startswith(str(Path("graphs").absolute()))

    # NxDT's key is either passed on to Neuron, or reported as having no effect.
    on_neuron = name in ("neuron", "xla")
    assert ("NEURON_RT_EXEC_TIMEOUT" in variables) == on_neuron
    assert ("neuron_rt_exec_timeout" in output) != on_neuron

    # Only native Neuron has operators that fall back to the CPU, and is seeded through torch.
    assert ("aten::bernoulli" in output) == (name == "neuron")
    assert ("seed" in calls) == (name != "neuron")

    if name == "xla":
        assert {"flash", "cut"} <= calls.keys()
        assert variables["XLA_DOWNCAST_BF16"] == "0"
    else:
        assert summary("run")["peak_bytes"] == [1234, 1234]
        assert summary("run")["graphs_compiled"] > 0


def under_mpirun(host):
    return {
        "OMPI_COMM_WORLD_RANK": host,
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_RANK": "0",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
    }


def in_a_tpu_slice(host):
    return {
        "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1",
        "TORCH_TPU_TOPOLOGY": "2,2,1",
        "TPU_WORKER_ID": host,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variables_of", "dp", "pp"),
    [("hpu", under_mpirun, 4, 1), ("tpu", in_a_tpu_slice, 1, 4)],
)
def test_two_hosts_of_two_ranks_train_together(zoo, machine, name, variables_of, dp, pp):
    machine(*MACHINES[name], name)
    arguments = (
        "train",
        zoo.config("llama"),
        "model.num_layers=4",
        "trainer.max_steps=1",
        "trainer.devices=2",
        f"distributed_strategy.pipeline_model_parallel_size={pp}",
        "exp_manager.explicit_log_dir=run",
        "data.micro_batch_size=1",
    )
    port = str(free_port())
    processes = []
    for host in ("0", "1"):
        processes.append(start_on_fake_vendor(*arguments, MASTER_PORT=port, **variables_of(host)))
    for process in processes:
        output_of(process)

    layout = summary("run")["layout"]
    assert (layout["dp"], layout["pp"]) == (dp, pp)


@pytest.mark.slow
def test_a_tpu_trains_in_bf16_and_knows_its_peak(zoo, machine):
    machine(*MACHINES["tpu"], "tpu")
    words = "train", zoo.config("llama"), "trainer.devices=1", "exp_manager.explicit_log_dir=run"
    output_of(start_on_fake_vendor(*words, "precision=mixed_precision", "trainer.max_steps=2"))
    assert metrics("run")[-1]["mfu"] > 0


@pytest.mark.slow
def test_xla_meets_at_the_first_host_and_gives_each_rank_a_cache(zoo, machine):
    words = "train", zoo.config("llama"), "trainer.max_steps=2", "data.micro_batch_size=1"
    command(*words, "exp_manager.explicit_log_dir=cpu")
    machine(*MACHINES["xla_tpu"], "xla_tpu")
    words += "trainer.devices=2", "exp_manager.explicit_log_dir=run"
    shared = {"MASTER_PORT": str(free_port()), "TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}
    hosts = [start_on_fake_vendor(*words, **shared, **under_mpirun(host)) for host in "01"]
    for host in reversed(hosts):
        output_of(host)

    assert figures_of("run") == pytest.approx(figures_of("cpu"), rel=1e-4)
    assert len({calls_of_rank(rank)["cache"] for rank in range(4)}) == 4


def install_neuron_parallel_compile():
    """Write a stand-in for that program, and return its folder."""
    program = Path("bin/neuron_parallel_compile").absolute()
    program.parent.mkdir()
    program.write_text(
        "#!/bin/sh\n"
        "shift 3\n"  # drops `python -m loomtrain`
        f'NEURON_EXTRACT_GRAPHS_ONLY=1 exec {sys.executable} {FAKE_VENDORS}/command.py "$@"\n'
    )
    program.chmod(0o755)
    return program.parent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("neuron", "TORCH_NEURONX_COMPILE_ONLY"),
        ("hpu", "PT_COMPILE_ONLY_MODE"),
        ("xla", "NEURON_EXTRACT_GRAPHS_ONLY"),
    ],
)
def test_compiling_is_a_warmup_run_in_the_vendors_compile_only_mode(zoo, machine, name, switch):
    machine(*MACHINES[name], name)
    path = f"{install_neuron_parallel_compile()}:{os.environ['PATH']}"
    overrides = "model.num_layers=2", "compile.enabled=true", "trainer.devices=1"
    output = output_of(start_on_fake_vendor("compile", zoo.config("llama"), *overrides, PATH=path))

    assert calls_of_rank(0)["environment"][switch] == "1"
    assert "Nothing was trained" in output
    assert not Path("runs").exists()
