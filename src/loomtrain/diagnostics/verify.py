"""`loomtrain verify`: the ranks train and save their tensors, then one repeats the steps alone.

It always compares in fp32, whose rounding hides nothing, and then in bf16 if the run uses that.
"""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import median

import torch
from torch import Tensor

from loomtrain.checkpoint.snapshot import WEIGHTS, weight_chunks, with_prefix
from loomtrain.checkpoint.tensors import TensorReader, save_tensors
from loomtrain.config import Config
from loomtrain.config.schema import Compile
from loomtrain.diagnostics.comparison import (
    FP32_TOLERANCE,
    Difference,
    compare_layouts,
    figures_of,
    gradient_chunks,
    whole_values,
)
from loomtrain.diagnostics.routes import Routes
from loomtrain.engine.build import build
from loomtrain.engine.rank import RankRun
from loomtrain.engine.stats import StepStats
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.sharding import TensorChunk, full_slices
from loomtrain.run.objective_state import set_up_objective
from loomtrain.specs.layout import Layout
from loomtrain.utils.storage import Folder

BF16_FACTOR = 4  # how many times one device's own error a layout may have
# One device's own error, as a share of a gradient. Sound runs have a few hundredths, and a kernel
# that is wrong only in bf16 would otherwise excuse the layout's error with its own.
MOST_TYPICAL_ERROR = 0.2
_MOST_ERROR_OF_A_MATRIX = 0.5
_NEGLIGIBLE = 0.1  # of a typical gradient's size; so small a one may be all rounding
_BF16_ROUNDING = 2**-8  # the least that is assumed of that error, as a share of the value
_GRADIENTS = "gradients/"


@dataclass(frozen=True)
class Fp32Comparison:
    differences: list[Difference]
    unequal_initial_weights: list[str]  # by name; they must be the same bit for bit
    near_ties: int  # tokens that one device routed as the layout had, against its own choice
    other_routes: int  # tokens whose experts differ by more than rounding

    @property
    def values_agree(self) -> bool:
        if self.unequal_initial_weights:
            return False
        return all(difference.is_allowed for difference in self.differences)

    @property
    def passed(self) -> bool:
        return self.values_agree and self.other_routes == 0


@dataclass(frozen=True)
class Bf16Comparison:
    differences: list[Difference]  # from fp32, as root mean squares
    typical_error: float  # one device's own, as a share of a typical gradient
    lost_gradients: list[str]  # the matrices for which one device's own is far off

    @property
    def one_device_is_sound(self) -> bool:
        return self.typical_error <= MOST_TYPICAL_ERROR and not self.lost_gradients

    @property
    def passed(self) -> bool:
        if not self.one_device_is_sound:
            return False
        return all(difference.is_allowed for difference in self.differences)


@dataclass(frozen=True)
class _SavedStep:
    """What the layout computed in one step."""

    index: int
    stats: StepStats
    folder: Folder  # has the gradients; in fp32 also the weights before the step, and the routes

    @cached_property
    def tensors(self) -> TensorReader:
        return TensorReader(self.folder)

    def value(self, name: str) -> Tensor:
        """Return one of the step's figures, or the whole gradient of that parameter."""
        figures = figures_of(self.stats)
        if name in figures:
            return figures[name]
        return self.tensors.full_tensor(_GRADIENTS + name)

    def gradients(self, names: list[str]) -> Iterator[TensorChunk]:
        """Read whole gradients one at a time, since a model's may not fit in memory twice."""
        for name in names:
            gradient = self.value(name)
            shape = tuple(gradient.shape)
            yield TensorChunk(name, shape, full_slices(shape), gradient)

    def prepare_to_repeat(self, run: RankRun) -> Routes:
        """Give `run` this step's weights and routes, so that rounding does not build up."""
        run.buckets.load_params(partial(TensorReader(self.folder).read, prefix=WEIGHTS))
        routes = Routes(self.folder)
        routes.repeat(run)
        return routes


def verify(run: RankRun, folder: Folder, steps: int) -> Iterator[Fp32Comparison | Bf16Comparison]:
    """Yield each comparison on the first rank, as soon as it is made. Every rank must iterate.

    All ranks must see `folder`. bf16 is compared only if fp32 has passed.
    """
    uses_bf16 = run.dtype != torch.float32
    fp32_config = replace(run.config, precision=replace(run.config.precision, type="fp32"))

    fp32_run = build(replace(run.spec, config=fp32_config), run.mesh) if uses_bf16 else run
    fp32_steps = _train_in_layout(fp32_run, folder / "fp32", steps)
    # A run that is done with must leave room for the next.
    del fp32_run
    gc.collect()
    bf16_steps = _repeat_in_layout(run, fp32_steps, folder / "bf16") if uses_bf16 else []
    run.optimizer.state.clear()
    if run.mesh.rank != 0:
        return

    in_fp32 = _compare_in_fp32(_on_one_device(run, fp32_config), fp32_steps)
    yield in_fp32
    if in_fp32.passed and uses_bf16:
        gc.collect()
        yield _compare_in_bf16(_on_one_device(run, run.config), fp32_steps, bf16_steps)


def _train_in_layout(run: RankRun, root: Folder, steps: int) -> list[_SavedStep]:
    """Train from the initial weights, and save all that each step is to be repeated from."""
    set_up_objective(run, None, lambda: run.read_initial_weights)
    run.buckets.load_params(run.read_initial_weights)
    saved_steps = []
    for index in range(steps):
        folder = root / str(index)
        routes = Routes(folder)
        routes.record(run)
        saved_steps.append(_run_and_save(run, index, folder, with_weights=True))
        routes.save(run)
    return saved_steps


def _repeat_in_layout(run: RankRun, steps: list[_SavedStep], root: Folder) -> list[_SavedStep]:
    saved_steps = []
    for step in steps:
        step.prepare_to_repeat(run)
        folder = root / str(step.index)
        saved_steps.append(_run_and_save(run, step.index, folder, with_weights=False))
    return saved_steps


def _run_and_save(run: RankRun, index: int, folder: Folder, with_weights: bool) -> _SavedStep:
    """Run the step that `train` would, and save its tensors as they are before the update."""

    def save() -> None:
        weights = weight_chunks(run.buckets) if with_weights else []
        gradients = with_prefix(_GRADIENTS, gradient_chunks(run))
        save_tensors(weights + gradients, folder, run.mesh.checkpoint)

    batches = run.training_batch(index)
    stats = run.train_step.run(batches, index, run.learning_rate(index), on_gradients=save)
    return _SavedStep(index, stats, folder)


def _on_one_device(run: RankRun, config: Config) -> RankRun:
    """Build the plainest form of the run: one rank, uncompiled, with nothing recomputed."""
    model = replace(config.model, activations_checkpoint_granularity=None)
    config = replace(config, model=model, compile=Compile(enabled=False))
    if config.data.micro_batch_size == "auto":
        # The size was fitted to a rank of the layout, which holds less than this one.
        config = replace(config, data=replace(config.data, micro_batch_size=1))
    mesh = Mesh(Layout(), 0, run.device, 1, config.trainer.hang_timeout)
    return build(replace(run.spec, config=config), mesh)


def _compare_in_fp32(alone: RankRun, steps: list[_SavedStep]) -> Fp32Comparison:
    unequal_weights = _unequal_initial_weights(alone, steps[0])
    differences = []
    near_ties = 0
    other_routes = 0
    for step in steps:
        routes = step.prepare_to_repeat(alone)
        stats = alone.train_step.forward_backward(alone.training_batch(step.index), step.index)
        chunks = gradient_chunks(alone)
        in_layout = step.gradients([chunk.name for chunk in chunks])
        differences += compare_layouts(
            step.stats, in_layout, whole_values(stats, chunks), FP32_TOLERANCE, step.index + 1
        )
        near_ties += routes.near_ties
        other_routes += routes.other_routes
    return Fp32Comparison(differences, unequal_weights, near_ties, other_routes)


def _unequal_initial_weights(alone: RankRun, first_step: _SavedStep) -> list[str]:
    alone.buckets.load_params(alone.read_initial_weights)
    names = []
    for chunk in weight_chunks(alone.buckets):
        in_layout = first_step.tensors.full_tensor(chunk.name)
        if not torch.equal(chunk.tensor.float().cpu(), in_layout):
            names.append(chunk.name)
    return names


@dataclass(frozen=True)
class _Bf16Errors:
    """Root mean squares: of one value in fp32, and of its errors in bf16."""

    size: float
    of_one_device: float
    of_layout: float
    is_matrix: bool

    @property
    def share_of_one_device(self) -> float:
        """Its error as a share of the value. A NaN is infinitely wrong."""
        share = self.of_one_device / self.size
        return math.inf if math.isnan(share) else share


def _compare_in_bf16(
    alone: RankRun, fp32_steps: list[_SavedStep], bf16_steps: list[_SavedStep]
) -> Bf16Comparison:
    """Allow the layout a few times the error that one device has.

    No fixed tolerance would do: how far bf16 strays depends on the model, its weights and its data.
    """
    differences = []
    typical_errors = []
    lost_gradients: set[str] = set()
    for fp32_step, bf16_step in zip(fp32_steps, bf16_steps, strict=True):
        errors = _measure_errors(alone, fp32_step, bf16_step)
        shares = [error.share_of_one_device for error in errors.values() if error.size]
        typical_error = median(shares) if shares else 0.0
        typical_errors.append(typical_error)
        lost_gradients.update(_lost_gradients(errors))
        for name, error in errors.items():
            tolerated = BF16_FACTOR * _usual_error(name, errors, typical_error)
            step = bf16_step.index + 1
            differences.append(Difference(name, error.size, error.of_layout, tolerated, step))
    return Bf16Comparison(differences, max(typical_errors), sorted(lost_gradients))


def _lost_gradients(errors: dict[str, _Bf16Errors]) -> Iterator[str]:
    """Name the matrices whose gradients are far off on one device, however few they are."""
    matrices = {name: error for name, error in errors.items() if error.is_matrix and error.size}
    if not matrices:
        return
    typical_size = median(error.size for error in matrices.values())
    for name, error in matrices.items():
        matters = error.size >= _NEGLIGIBLE * typical_size
        if matters and error.share_of_one_device > _MOST_ERROR_OF_A_MATRIX:
            yield name


def _measure_errors(
    alone: RankRun, fp32_step: _SavedStep, bf16_step: _SavedStep
) -> dict[str, _Bf16Errors]:
    index = fp32_step.index
    fp32_step.prepare_to_repeat(alone)
    stats = alone.train_step.forward_backward(alone.training_batch(index), index)
    errors = {}
    for name, on_one_device in whole_values(stats, gradient_chunks(alone)).items():
        exact = fp32_step.value(name)
        errors[name] = _Bf16Errors(
            size=_root_mean_square(exact),
            of_one_device=_root_mean_square(on_one_device.cpu() - exact),
            of_layout=_root_mean_square(bf16_step.value(name) - exact),
            is_matrix=exact.ndim > 1,
        )
    return errors


def _usual_error(name: str, errors: dict[str, _Bf16Errors], typical_error: float) -> float:
    """Return one device's error, raised where a number or a short bias rounded well by luck."""
    candidates = [
        errors[name].of_one_device,
        max(typical_error, _BF16_ROUNDING) * errors[name].size,
    ]
    # A bias's gradient sums the same terms as its weight's.
    weight_name = name.replace(".bias", ".weight")
    if weight_name in errors:
        candidates.append(errors[weight_name].of_one_device)
    return max(candidates)


def _root_mean_square(tensor: Tensor) -> float:
    return tensor.square().mean().sqrt().item()
