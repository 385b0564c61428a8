"""A few training steps on simulated GPUs, and what `transformers` makes of the same examples."""

import copy
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from helpers import oracle
from helpers.gather import joined
from helpers.layouts import use_small_buckets
from helpers.one_device import examples_of, run_of
from helpers.oracle import assert_rounding
from helpers.simulated import ON_GPU, on_gpus
from helpers.zoo import load
from loomtrain import devices, load_config, models
from loomtrain.commands.ranks import launcher_for
from loomtrain.diagnostics.comparison import gradient_chunks
from loomtrain.engine.build import build
from loomtrain.interop.hf.names import hf_tensor_layout
from loomtrain.parallel.mesh import Mesh
from loomtrain.resolve.layout import layout_of
from loomtrain.run.objective_state import set_up_objective
from loomtrain.run.spec import make_run_spec

STEPS = 3  # the second meets the first one's update, and the third has a short batch
BF16 = "precision=mixed_precision"
UNCLIPPED = "trainer.gradient_clip_val=null"
_ADAMW = {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-5}  # as in the zoo's configs

# One device's gradients in bf16 are off by 1% to 3% of their norm. A part that is lost, doubled or
# stale is off by far more.
_BF16_GRADIENT_ERROR = 0.06
_BF16_FIGURE_ERROR = 0.03


class Training(NamedTuple):
    figures: list  # each step's loss and gradient norm
    gradients: dict  # of the first step


def train(run):
    """Take the steps as `loomtrain train` does, and return a `Training` on every rank."""
    set_up_objective(run, None, lambda: run.read_initial_weights)
    run.buckets.load_params(run.read_initial_weights)
    gradients = {}

    def keep_first_gradients():
        if not gradients:
            gradients.update(joined(run, gradient_chunks(run)))

    figures = []
    for step in range(STEPS):
        batches = run.training_batch(step)
        rate = run.learning_rate(step)
        stats = run.train_step.run(batches, step, rate, on_gradients=keep_first_gradients)
        figures.append((stats.loss, stats.gradient_norm))
    run.train_step.wait_for_weights()
    return Training(figures, gradients)


def train_on_gpus(gpus, jobs, **switches):
    """Return the `Training` of each job, which is a config and its overrides, from one launch."""
    return on_gpus(gpus, launch, gpus, jobs, **switches)


def only_once(function):
    """Like `cache`, but it keeps a failure too. Else each test of a launch would repeat it."""

    @cache
    def outcome(*arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    return lambda *arguments: outcome(*arguments).result()


def launch(gpus, jobs):
    """This runs in the process that has the GPUs."""
    use_small_buckets()
    placement = [ON_GPU, f"trainer.devices={gpus}"]
    configs = [load_config(path, [*overrides, *placement]) for path, *overrides in jobs]
    specs = [make_run_spec(config) for config in configs]
    return launcher_for(configs[0])(partial(_train_each, specs))


def _train_each(specs, launched, control):
    mesh = launched.mesh
    trainings = []
    for spec in specs:
        device = devices.select(spec.config).setup(mesh.rank, mesh.world.size)
        assert device.torch_device.type == "cuda"
        layout = layout_of(spec.config, mesh.world.size)
        run = build(spec, Mesh(layout, mesh.rank, device, spec.architecture.kv_heads, 300))
        trainings.append(train(run))
    return trainings


@cache
def from_transformers(zoo, name):
    """Return the `Training` of `transformers`, and our model without weights."""
    run = run_of(zoo.config(name), UNCLIPPED)
    batches = [examples_of(run, step) for step in range(STEPS)]
    model = load(name, zoo.folder(name))
    gradients = _gradients_as_saved(copy.deepcopy(model), batches[0])
    figures = oracle.train(model, batches, partial(torch.optim.AdamW, **_ADAMW))
    return Training(figures, gradients), models.create(run.spec.architecture, run.spec.head)


def _gradients_as_saved(model, rows):
    """Return the gradients under the names, and in the shapes, that a saved model has."""
    oracle.mean_loss(model, rows).backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    folder = Path(mkdtemp(dir="."))
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def assert_equals_transformers(found, zoo, name, bf16=False):
    """`found` must have trained that model of the zoo, `UNCLIPPED`."""
    expected, our_model = from_transformers(zoo, name)
    # A key's bias is frozen where its gradient is zero. `transformers` computes noise for it.
    frozen = {}
    for our_name, parameter in our_model.named_parameters():
        if not parameter.requires_grad:
            assert our_name.endswith("key.bias")
            frozen[our_name] = torch.zeros(parameter.shape)

    gradients = {}
    for hf_name, hf_tensor in hf_tensor_layout(our_model).items():
        if any(part.name not in frozen for part in hf_tensor.parts):
            gradients[hf_name] = hf_tensor.make((found.gradients | frozen).get)
    wanted = {hf_name: expected.gradients[hf_name] for hf_name in gradients}
    assert_same(Training(found.figures, gradients), Training(expected.figures, wanted), bf16)


def assert_same(found, expected, bf16=False):
    if not bf16:
        assert_rounding(found.gradients, expected.gradients)
        for step, (ours, theirs) in enumerate(zip(found.figures, expected.figures, strict=True)):
            assert_rounding(ours[0], theirs[0], f"the loss of step {step}")
            assert_rounding(ours[1], theirs[1], f"the gradient norm of step {step}")
        return

    assert found.gradients.keys() == expected.gradients.keys()
    for name, wanted in expected.gradients.items():
        error = (found.gradients[name] - wanted).norm()
        assert error <= _BF16_GRADIENT_ERROR * wanted.norm(), f"{name}: {error / wanted.norm()}"
    figures = torch.tensor(found.figures), torch.tensor(expected.figures)
    torch.testing.assert_close(*figures, rtol=_BF16_FIGURE_ERROR, atol=0)
