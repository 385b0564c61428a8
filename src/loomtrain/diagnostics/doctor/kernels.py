"""The device's kernels and its optimizer, against their formulas in fp32 on the CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loomtrain.data import IGNORE
from loomtrain.devices.ranks.base import RankDevice
from loomtrain.devices.ranks.cpu import CpuRank
from loomtrain.diagnostics.doctor.attention import check_attention
from loomtrain.diagnostics.doctor.bench import Bench, tiny_run
from loomtrain.diagnostics.doctor.check import (
    DTYPE_NAMES,
    IN_FP32,
    PORTABLE,
    TOLERANCES,
    Check,
    Finding,
    compare,
    failure,
)
from loomtrain.diagnostics.doctor.formula import DROPOUT_RATE, KernelTrial, check_share_dropped
from loomtrain.kernels import cpu_attention, native
from loomtrain.models.context import ONE_DEVICE
from loomtrain.models.lm_head import Logits, VocabParallelLinear
from loomtrain.models.param_spec import ZEROS
from loomtrain.optim.optimizers import create_unfused_optimizer
from loomtrain.optim.sharded import ShardedOptimizer, Skip
from loomtrain.specs.layout import Layout

_TORCHS_KERNELS = "compile.cpu_attention=false"
_NO_DROPOUT = "model.dropout=0"
_UPDATES = 3


def checks(bench: Bench) -> Iterator[Check]:
    for dtype in bench.dtypes:
        yield from _kernel_checks(bench, dtype)
    yield Check("optimizer", partial(_optimizer, bench), _another_optimizer(bench))


def _kernel_checks(bench: Bench, dtype: torch.dtype) -> Iterator[Check]:
    device = bench.device
    name = DTYPE_NAMES[dtype]
    is_fp32 = dtype == torch.float32
    last_resort = _another_device(bench) if is_fp32 else IN_FP32
    own_kernels = bench.on_eager_cpu and bench.config.compile.cpu_attention and native.supported()
    own_attention = own_kernels and cpu_attention.suits(torch.empty(0, dtype=dtype))

    attention = partial(_attention, device, dtype, own_attention)
    yield Check(
        f"attention, {name}",
        partial(attention, dropout=0.0),
        _TORCHS_KERNELS if own_attention else last_resort,
    )
    if bench.config.model.dropout != 0:
        yield Check(
            f"attention with dropout, {name}",
            partial(attention, dropout=DROPOUT_RATE),
            _TORCHS_KERNELS if own_attention else _NO_DROPOUT,
        )
        yield Check(f"dropout, {name}", partial(_dropout, device, dtype), _NO_DROPOUT)
    yield Check(
        f"matrix products, {name}",
        partial(_products, device, dtype),
        _TORCHS_KERNELS if own_kernels and is_fp32 else last_resort,
    )
    yield Check(f"LM head, {name}", partial(_lm_head, device, dtype), last_resort)


def _another_device(bench: Bench) -> str | None:
    return None if bench.on_cpu else "trainer.accelerator=cpu"


def _another_optimizer(bench: Bench) -> str | None:
    if bench.config.model.optim.name == "fused_adam":
        return "model.optim.name=adamw"
    return PORTABLE if bench.on_eager_cpu else _another_device(bench)


def _attention(
    device: RankDevice, dtype: torch.dtype, expects_own_kernel: bool, dropout: float
) -> Iterator[Finding]:
    if expects_own_kernel and isinstance(device, CpuRank) and not device.own_attention:
        yield failure("loomtrain's kernel could not be built with g++")
    yield from check_attention(device, dtype, dropout)


def _dropout(device: RankDevice, dtype: torch.dtype) -> Iterator[Finding]:
    def dropout(x: Tensor) -> Tensor:
        return device.kernels.dropout(x, DROPOUT_RATE)

    def formula(is_kept: Tensor, x: Tensor) -> Tensor:
        return x * is_kept / (1 - DROPOUT_RATE)

    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "dropout": dropout,
        "recomputed dropout": partial(device.kernels.checkpoint, dropout),
    }
    masks = []
    for what, kernel in kernels.items():
        never_zero = 1 + torch.rand(256, 129)
        trial = KernelTrial.run(kernel, device, dtype, input=never_zero)
        is_kept = trial.result != 0
        masks.append(is_kept)
        yield from trial.against(what, partial(formula, is_kept))
        yield from check_share_dropped(what, is_kept)
    if torch.equal(*masks):
        yield failure("two calls dropped the same elements")


def _products(device: RankDevice, dtype: torch.dtype) -> Iterator[Finding]:
    x = torch.randn(301, 264)
    weights = torch.randn(3, 520, 264)  # [experts, outputs, inputs]
    trial = KernelTrial.run(device.kernels.linear, device, dtype, input=x, weight=weights[0])
    yield from trial.against("a linear layer", functional.linear)
    if device.capabilities.static_shapes:  # there every expert computes every token
        return

    counts = [294, 0, 7]  # of the rows that go to each expert

    def grouped(x: Tensor, weights: Tensor) -> Tensor:
        ends = device.kernels.group_ends(torch.tensor(counts, device=x.device), weights)
        return device.kernels.grouped_mm(x, weights, ends)

    def one_by_one(x: Tensor, weights: Tensor) -> Tensor:
        groups = x.split(counts)
        outputs = [rows @ weight.T for rows, weight in zip(groups, weights, strict=True)]
        return torch.cat(outputs)

    trial = KernelTrial.run(grouped, device, dtype, input=x, weight=weights)
    yield from trial.against("the experts' product", one_by_one)


def _lm_head(device: RankDevice, dtype: torch.dtype) -> Iterator[Finding]:
    tokens = 150
    vocabulary = 509
    width = 64
    labels = torch.randint(vocabulary, (tokens,))
    labels[::7] = IGNORE
    inputs = {
        "input": torch.randn(tokens, width),
        "weight": torch.randn(vocabulary, width) / math.sqrt(width),
        "bias": torch.randn(vocabulary),
    }
    head = VocabParallelLinear(vocabulary, width, ONE_DEVICE, ZEROS, bias=True)
    head.rows_per_chunk = 64
    del head.weight, head.bias  # a module takes only parameters in the place of its own

    def logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Logits:
        head.weight = weight  # type: ignore[assignment]
        head.bias = bias  # type: ignore[assignment]
        return head(hidden)

    def summed_loss(*inputs: Tensor) -> Tensor:
        total, _ = logits(*inputs).cross_entropy(labels.to(device.torch_device))
        return total

    def token_losses(*inputs: Tensor) -> Tensor:
        return -logits(*inputs).log_probabilities(labels.to(device.torch_device))

    def formula(reduction: str, *inputs: Tensor) -> Tensor:
        scores = functional.linear(*inputs)
        return functional.cross_entropy(scores, labels, ignore_index=IGNORE, reduction=reduction)

    trial = KernelTrial.run(summed_loss, device, dtype, **inputs)
    yield from trial.against("cross-entropy", partial(formula, "sum"))
    trial = KernelTrial.run(token_losses, device, dtype, **inputs)
    yield from trial.against("log-probabilities", partial(formula, "none"))


def _optimizer(bench: Bench) -> Iterator[Finding]:
    config = bench.config
    optim = config.model.optim
    run = tiny_run(config, bench.mesh(Layout()), torch.float32, Layout())
    # This run only lends its buckets to the reference. apex's optimizer would refuse a CPU.
    lender = replace(config, model=replace(config.model, optim=replace(optim, name="sgd")))
    on_cpu = tiny_run(lender, bench.plain_cpu(), torch.float32, Layout())
    reference = create_unfused_optimizer(optim, on_cpu.buckets.trainable)
    initial_weights = [bucket.master.clone() for bucket in reference.buckets]

    for step in range(_UPDATES):
        # Their sizes reach from 1 to below eps.
        gradients = [
            torch.randn_like(weights) * 10 ** (-9 * torch.rand_like(weights))
            for weights in initial_weights
        ]
        _update(run.optimizer, run.device, gradients, run.learning_rate(step))
        _update(reference, on_cpu.device, gradients, run.learning_rate(step))

    for found, expected, initial in zip(
        run.optimizer.buckets, reference.buckets, initial_weights, strict=True
    ):
        yield compare(
            f"the update of {optim.name}",
            found.master.cpu() - initial,
            expected.master - initial,
            TOLERANCES[torch.float32],
        )


def _update(
    optimizer: ShardedOptimizer, device: RankDevice, gradients: list[Tensor], learning_rate: float
) -> None:
    for bucket, gradient in zip(optimizer.buckets, gradients, strict=True):
        bucket.gradients.copy_(gradient)
    # Not 1, so that the check covers a kernel that scales the gradient itself.
    scale = torch.tensor(0.5).to(device.torch_device)
    optimizer.step(learning_rate, scale, Skip.known(False, device.torch_device))
    device.mark_step()
