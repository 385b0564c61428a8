"""The vendors' files against stand-ins that hold them to the documented rules. No real device is involved."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from oracle import assert_rounding
from processes import ROOT, command, metrics, summary
from torch.nn.functional import scaled_dot_product_attention
from zoo import write_rows

from loomtrain import UserError, devices, load_config, vendors
from loomtrain.config.schema import Optim
from loomtrain.devices import cuda, trainium
from loomtrain.devices.environment import variables
from loomtrain.optim.optimizers import create_optimizer

STAND_INS = ROOT / "tests/stand_ins"
TRN1, TRN2 = ({"dev/neuron0": "", "sys/class/dmi/id/product_name": name} for name in ("trn1.2xlarge", "trn2.3xlarge"))


def pci(vendor, device):
    ids = {"vendor": vendor, "device": device}
    return {f"sys/bus/pci/devices/{slot}/{name}": f"{value}\n" for slot in range(2) for name, value in ids.items()}


MACHINES = {
    "neuron": (TRN2, {"torch-neuronx": "2.14.0"}),
    "hpu": (pci("0x1da3", "0x1020"), {"habana-torch-plugin": "1.24.0"}),
    "tpu": (pci("0x1ae0", "0x0063"), {"torch-tpu": "0.2.0"}),
    "xla": (TRN1, {"torch-neuronx": "2.9.0.2", "neuronx-distributed": "0.15.0"}),
}


@pytest.fixture
def machine(monkeypatch):
    """Makes a machine's files and its installed packages. With `plug_in`, torch loads that stand-in when imported."""

    def make(files, packages, plug_in=None):
        texts = {f"machine/{name}": text for name, text in files.items()}
        for name, version in packages.items():
            folder = f"site/{name.replace('-', '_')}-{version}.dist-info"
            texts[f"{folder}/METADATA"] = f"Name: {name}\nVersion: {version}\n"
        if plug_in:
            texts[f"{folder}/entry_points.txt"] = f"[torch.backends]\nplug_in = as_{plug_in}:load\n"
        if plug_in == "hpu":  # the one that is imported before torch
            texts["site/habana_frameworks/__init__.py"] = "import torch"
        for name, text in texts.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        monkeypatch.setattr(vendors, "ROOT", Path("machine").absolute())
        monkeypatch.setattr(os, "environ", dict(os.environ))
        monkeypatch.syspath_prepend("site")

    return make


def on_stand_in(*words, **more):
    """Returns what was printed, and what the first and the second rank asked of the plug-in."""
    env = os.environ | {"PYTHONPATH": f"{Path('site').absolute()}:{STAND_INS}"} | more
    words = sys.executable, STAND_INS / "command.py", *words, "trainer.accelerator=auto"
    result = subprocess.run(words, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.returncode == 0, result.stdout
    calls = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    Path("calls.jsonl").unlink()
    return result.stdout, *({what: value for rank, what, value in calls if rank == each} for each in "01")


def losses(run):
    return [line[key] for key in ("reduced_train_loss", "gradient_norm", "val_loss") for line in metrics(run, key)]


@pytest.mark.parametrize(
    ("name", "layout", "place", "compiler", "cache"),
    [
        ("neuron", "tp2", "neuron:1", "neuron", "TORCH_NEURONX_NEFF_CACHE_DIR"),
        pytest.param("hpu", "dp2", "hpu", "hpu_backend", "PT_HPU_RECIPE_CACHE_CONFIG", marks=pytest.mark.slow),
        pytest.param("tpu", "pp2", "tpu", "tpu", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT", marks=pytest.mark.slow),
        pytest.param("xla", "pp2", "cpu", None, "NEURON_COMPILE_CACHE_URL", marks=pytest.mark.slow),
    ],
)
def test_a_device_is_found_set_up_in_order_and_trains_as_the_cpu(zoo, machine, name, layout, place, compiler, cache):
    words = "train", zoo.config("llama"), "model.num_layers=2", "trainer.max_steps=3", "neuron_rt_exec_timeout=100"
    words += "compiler_cache_url=graphs", "exp_manager.export_model=false"
    if name == "xla":  # long enough for the flash kernel
        words += "data.seq_length=2048", "model.max_position_embeddings=2048", "data.global_batch_size=2"
        words += f"data.train_dir={write_rows(Path('rows.jsonl'), zoo.rows('llama')[2:])}", "data.val_dir=null"
    command(*words, "exp_manager.explicit_log_dir=cpu")
    machine(*MACHINES[name], name)
    there = f"parallel={layout}", "compile.enabled=true", "exp_manager.explicit_log_dir=run"
    output, _, calls = on_stand_in(*words, *there, XLA_DOWNCAST_BF16="1")

    assert losses("run") == pytest.approx(losses("cpu"), rel=1e-4) and summary("run")["device"] == name
    assert (calls["place"], calls.get("compiled")) == (place, compiler)
    assert calls["environment"][cache].startswith(str(Path("graphs").absolute()))
    on_neuron = name in ("neuron", "xla")
    assert ("NEURON_RT_EXEC_TIMEOUT" in calls["environment"]) == on_neuron == ("neuron_rt_exec_timeout" not in output)
    assert ("aten::bernoulli" in output) == (name == "neuron") == ("seed" not in calls)
    if name == "xla":
        assert calls["flash"] and calls["cut"] and calls["environment"]["XLA_DOWNCAST_BF16"] == "0"
    else:
        assert summary("run")["peak_bytes"] == [1234, 1234] and summary("run")["graphs_compiled"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "switch"),
    [("neuron", "TORCH_NEURONX_COMPILE_ONLY"), ("hpu", "PT_COMPILE_ONLY_MODE"), ("xla", "NEURON_EXTRACT_GRAPHS_ONLY")],
)
def test_compiling_is_a_trial_in_the_vendors_compile_only_mode(zoo, machine, name, switch):
    machine(*MACHINES[name], name)
    wrapper = Path("bin/neuron_parallel_compile")
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\nshift 3\nNEURON_EXTRACT_GRAPHS_ONLY=1 exec {sys.executable} {STAND_INS}/command.py "$@"'
    )
    wrapper.chmod(0o755)
    words = "compile", zoo.config("llama"), "model.num_layers=2", "compile.enabled=true", "trainer.devices=1"
    output, calls, _ = on_stand_in(*words, PATH=f"{wrapper.parent.absolute()}:{os.environ['PATH']}")
    assert calls["environment"][switch] == "1" and "Nothing was trained" in output and not Path("runs").exists()


@pytest.mark.parametrize(
    ("asked", "files", "packages", "message"),
    [
        ("neuron", {}, {}, "torch-neuronx is not installed.*\n.*pip.repos.neuron.amazonaws.com.*torch-neuronx==2.14"),
        ("auto", TRN2, {"torch-neuronx": "1.0"}, "PyPI's empty placeholder.*\n.*torch-neuronx==2.14"),
        ("auto", TRN1, {"torch-neuronx": "1.0"}, "PyPI's empty placeholder.*\n.*torch-neuronx==2.9"),
        ("neuron", TRN2, {"torch-neuronx": "2.9.0"}, "is for trainer.accelerator=xla"),
        ("auto", TRN1, {"torch-neuronx": "2.14.0"}, "is for trainer.accelerator=neuron.*\n.*torch-neuronx==2.9"),
        ("auto", pci("0x1da3", "0x1020"), {}, "habanalabs-installer"),
        ("auto", pci("0x1ae0", "0x006f"), {}, "pip install torch-tpu"),
        ("auto", pci("0x1ae0", "0x005e"), {"torch-tpu": "0.2.0"}, r"torch_xla\[tpu\]"),
    ],
)
def test_missing_or_wrong_software_gets_the_install_command(zoo, machine, asked, files, packages, message):
    machine(files, packages)
    with pytest.raises(UserError, match=message):
        devices.select(load_config(zoo.config("llama"), [f"trainer.accelerator={asked}"]))


def test_a_cloud_machines_network_card_is_no_tpu(machine):
    machine(pci("0x1ae0", "0x0042"), {})
    assert vendors.resolve("auto") == "auto"


def test_trainiums_ranks_and_nxdts_keys(zoo, machine):
    machine(TRN2 | {"dev/neuron1": ""}, {"torch-neuronx": "2.9.0"})
    assert (trainium.count(), trainium.memory(), trainium.peak_flops()) == (8, 24 * 2**30, 166.75e12)
    os.environ.update(NEURON_RT_VISIBLE_CORES="0-1,5", NEURON_CC_FLAGS="-O1", BUCKET_CAP_MB="7")
    keys = "compiler_flags=--model-type transformer", "bucket_size_collectives=1024", "model.fusions.softmax=true"
    config = load_config(zoo.config("llama"), [*keys, "trainer.accelerator=auto", "trainer.sequential_move_factor=4"])
    exported = variables("xla", config, False)
    assert trainium.count() == 3 and exported["NEURON_CC_FLAGS"] == "-O1 --model-type transformer --auto-cast=none"
    assert (exported["BUCKET_CAP_MB"], exported["NEURON_FUSE_SOFTMAX"]) == ("7", "1") and "FI_PROVIDER" not in exported
    assert config.notices == ("These keys have no effect here: trainer.sequential_move_factor, compile.enabled.",)
    os.environ.update(exported)
    assert variables("xla", config, False) == exported
    os.environ["NEURON_EXTRACT_GRAPHS_ONLY"] = "1"  # training would save numbers that mean nothing
    with pytest.raises(UserError, match="Use COMPILE=1"):
        variables("xla", config, False)


def test_fused_adam_needs_cuda_and_nvidias_apex(zoo, machine):
    machine({}, {})
    config = load_config(zoo.config("llama"), ["model.optim.name=fused_adam"])
    with pytest.raises(UserError, match="is for CUDA"):
        devices.select(config)
    Path("site/apex").mkdir(parents=True)
    Path("site/apex/__init__.py").touch()
    with pytest.raises(UserError, match=r"(?s)unrelated web toolkit.*github\.com/NVIDIA/apex"):
        cuda.Cuda.require(config)


def test_apexs_count_of_steps_is_kept_with_the_moments(monkeypatch):
    counts = []

    class FusedAdam(torch.optim.Optimizer):
        def __init__(self, groups, lr, betas, eps, adam_w_mode):
            super().__init__(groups, {"lr": lr})

        def step(self):
            for group in self.param_groups:
                group["step"] = group.get("step", 0) + 1
                counts.append((group["step"], group["params"][0].item()))

    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FusedAdam))
    bucket = SimpleNamespace(master=torch.ones(1), decays=True)
    optimizer = create_optimizer(Optim("fused_adam"), [bucket], False)
    optimizer.state[bucket.master]["step"] = torch.tensor(40.0)  # as a resume does
    for bucket.master.grad in (torch.ones(1), None, torch.ones(1)):
        optimizer.step()
    assert counts == [(41, 1), (42, 1)] and optimizer.state[bucket.master]["step"] == 42


def documented_varlen(query, key, value, edges, key_edges, longest, longest_key, *, window_size):
    assert edges.dtype == torch.int32 and longest == edges.diff().max() and window_size in [(-1, 0), (-1, -1)]
    parts = ([each[start:stop].transpose(0, 1) for each in (query, key, value)] for start, stop in pairwise(edges))
    return torch.cat(
        [scaled_dot_product_attention(*part, is_causal=not window_size[1]) for part in parts], 1
    ).transpose(0, 1)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_variable_length_attention_equals_padded_rows(place, causal):
    if place == "cuda" and not (torch.cuda.is_available() and cuda._varlen_kernel()):
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    inputs = [torch.randn(12, heads, 16, device=place).bfloat16().requires_grad_() for heads in (4, 2, 2)]
    kernel = cuda._varlen_kernel() if place == "cuda" else documented_varlen
    attend = cuda.VariableLength(kernel, [5, 1, 6], causal, torch.device(place))
    ours, exact = attend(*inputs, 0.0), attend(*(each.float() for each in inputs), 0.0)  # fp32 goes to padded rows
    gradients = [torch.autograd.grad(each.float().square().sum(), inputs) for each in (ours, exact)]
    for actual, expected in zip([ours, *gradients[0]], [exact, *gradients[1]], strict=True):
        assert (actual.float() - expected.float()).norm() < 0.02 * expected.float().norm()
    assert_rounding(
        exact[5].cpu(), inputs[2][5].float().repeat_interleave(2, 0).flatten().cpu()
    )  # it sees itself alone


def test_torchs_variable_length_kernel_has_the_form_that_we_call():
    assert (cuda._varlen_kernel() is not None) == (vendors.release_of("torch") >= (2, 11))
