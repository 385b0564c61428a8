"""One training step, for any model, task and layout. Every command that trains calls `run`.

The host only launches work: the passes, one all-reduce of the step's scalars, and the update. It
waits for the device once, at the very end, when it reads those scalars.

`device.mark_step()` ends a graph on a device with lazy tensors. Elsewhere it does nothing.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from loomtrain.data import MicroBatch
from loomtrain.engine.scalars import Scalars, from_host
from loomtrain.engine.stats import EvaluationStats, LabelScores, StepStats
from loomtrain.engine.whole_weights import whole_weights
from loomtrain.models.base import Model
from loomtrain.models.experts import SparseDecoder
from loomtrain.models.routing import routing_size
from loomtrain.optim.sharded import ShardedOptimizer, Skip
from loomtrain.parallel.data_parallel import Buckets
from loomtrain.parallel.mesh import Mesh
from loomtrain.parallel.param_gather import ParamGather
from loomtrain.parallel.pipeline_parallel import run_pipeline
from loomtrain.tasks.objective import Objective
from loomtrain.utils.rng import derive_seed


class _LocalSums(NamedTuple):
    """What this rank's micro-batches add up to."""

    loss: Tensor  # the flattened loss: [sum, count, the metrics' sums...]
    routing: Tensor  # the experts' loads; empty for a dense model
    by_label: list[LabelScores]  # empty in training


class _Gradients(NamedTuple):
    """What the host holds once the buckets hold the gradient of the global batch's summed loss."""

    scale: Tensor  # turns that into the clipped gradient of the mean loss
    skip: Skip
    scalars: Scalars  # summed over all ranks


class TrainStep:
    """One rank's part in training on a global batch, and in scoring one."""

    def __init__(
        self,
        model: Model,
        objective: Objective,
        mesh: Mesh,
        stages: list[range],
        buckets: Buckets,
        optimizer: ShardedOptimizer,
        dtype: torch.dtype,
        seed: int,
        max_gradient_norm: float | None,
    ) -> None:
        self.model = model
        self.objective = objective
        self.mesh = mesh
        self.device = mesh.device
        self.stages = stages  # the layers of each stage of the pipeline, on any rank
        self.buckets = buckets
        self.optimizer = optimizer
        self.dtype = dtype
        self.seed = seed
        self.max_gradient_norm = max_gradient_norm
        # The other ranks' updated weights arrive while the next forward pass runs. So between
        # steps only the masters are current, except inside `current_weights`.
        self.gather = ParamGather(buckets)
        self.gather.overlap_with(model)

    def run(
        self,
        batches: list[MicroBatch],
        step: int,
        learning_rate: float,
        *,
        should_stop: Callable[[], bool] | None = None,
        wants_save: bool = False,
        with_parameter_norm: bool = False,
        on_gradients: Callable[[], object] | None = None,
        while_waiting: Callable[[], object] | None = None,
    ) -> StepStats:
        """Train on this rank's micro-batches of one global batch. Every rank must call this.

        If the loss or the gradient is not finite, the update changes nothing.

        `should_stop` and `wants_save` are this rank's requests, which the result brings to all.
        `on_gradients` is called just before the update. `while_waiting` is called when all work
        has been launched, and the host would otherwise be idle.
        """
        gradients = self._compute_gradients(batches, step, should_stop, wants_save)

        self.optimizer.step(learning_rate, gradients.scale, gradients.skip, on_gradients)
        self.gather.after_update()
        self.device.mark_step()

        if with_parameter_norm:
            squared_norm = self._squared_parameter_norm(just_updated=True)
            gradients.scalars.update(squared_parameter_norm=squared_norm)
            self.device.mark_step()

        if while_waiting is not None:
            while_waiting()
        return _read_stats(gradients.scalars, with_parameter_norm)

    def forward_backward(self, batches: list[MicroBatch], step: int) -> StepStats:
        """Leave in the buckets the clipped gradient that `run` would use, and update nothing.

        This makes no optimizer state, so a reference on one device needs half the memory.
        """
        gradients = self._compute_gradients(batches, step, should_stop=None, wants_save=False)
        for bucket in self.buckets.trainable:
            bucket.gradients[bucket.owned].mul_(gradients.scale)
        self.device.mark_step()
        return _read_stats(gradients.scalars, with_parameter_norm=False)

    def evaluate(
        self, batches: list[MicroBatch], should_stop: Callable[[], bool] | None = None
    ) -> EvaluationStats:
        """Score this rank's micro-batches of one global batch. Every rank must call this."""
        with torch.no_grad():
            sums = self._run_micro_batches(batches, step=None)
        requests = from_host(self.device.torch_device, stop=_is_asked(should_stop))
        scalars = Scalars(loss_sums=sums.loss, **requests)
        scalars.all_reduce(self.mesh.world)
        self.device.mark_step()
        stop_requested = scalars.read("stop") > 0
        return EvaluationStats(scalars.read_list("loss_sums"), stop_requested, sums.by_label)

    def _compute_gradients(
        self,
        batches: list[MicroBatch],
        step: int,
        should_stop: Callable[[], bool] | None,
        wants_save: bool,
    ) -> _Gradients:
        """Run the forward and backward passes, and sum gradients and scalars over the ranks."""
        self.buckets.start_step(len(batches))
        with torch.enable_grad():
            sums = self._run_micro_batches(batches, step)
        self.buckets.finish_grad_sync()

        tokens = sum(batch.real_tokens for batch in batches) if self.reports_loss else 0
        known_on_host = from_host(
            self.device.torch_device,
            tokens=tokens,
            stop=_is_asked(should_stop),
            save=wants_save,
            squared_parameter_norm=0.0,  # filled in after the update, if it is asked for
        )
        scalars = Scalars(
            squared_gradient_norm=self._local_squared_gradient_norm(),
            **known_on_host,
            loss_sum=sums.loss[0],
            count=sums.loss[1],
            metric_sums=sums.loss[2:] if self.objective.metrics_in_training else sums.loss[:0],
            routing_sums=sums.routing,
        )
        scalars.all_reduce(self.mesh.world)

        # The loss was summed, so dividing once here gives each target the same weight however the
        # batch was split. A count may be a sum of weights below 1, so only 0 is replaced.
        count = scalars.on_device("count")
        count = torch.where(count == 0, 1.0, count)
        loss = scalars.on_device("loss_sum") / count
        gradient_norm = scalars.on_device("squared_gradient_norm").sqrt() / count
        scale = self._clip_factor(gradient_norm) / count

        is_finite = (loss.isfinite() & gradient_norm.isfinite()).float()
        scalars.update(loss=loss, gradient_norm=gradient_norm, is_finite=is_finite)
        skip = Skip(on_device=1 - is_finite, read=lambda: not scalars.read("is_finite"))
        self.device.mark_step()
        return _Gradients(scale, skip, scalars)

    def _run_micro_batches(self, batches: list[MicroBatch], step: int | None) -> _LocalSums:
        """Run the pipeline's schedule. Without a `step`, run only forward and without dropout."""
        is_training = step is not None
        if self.model.training != is_training:
            self.model.train(is_training)
        loss = torch.zeros(self.objective.flat_size, device=self.device.torch_device)
        routing = loss.new_zeros(routing_size(self.model.architecture))
        sums = _LocalSums(loss, routing, by_label=[])

        forward = partial(self._forward, batches, step, sums)
        with self.gather.during_passes():
            run_pipeline(
                self.mesh,
                len(batches),
                forward,
                lambda index: self.empty_activations(batches[index]),
            )
        return sums

    def _forward(
        self,
        batches: list[MicroBatch],
        step: int | None,
        sums: _LocalSums,
        stage: int,
        index: int,
        hidden: Tensor | None,
    ) -> Tensor:
        """Run one stage on one micro-batch. The last stage returns the summed loss."""
        batch = batches[index]
        if step is not None:
            self.device.seed(derive_seed(self.seed, "dropout", step, index, stage, self.mesh.rank))
        output = self.model(self.stages[stage], hidden, batch)
        if step is not None and isinstance(self.model, SparseDecoder):
            sums.routing.add_(self.model.routing.sums())
        if stage < len(self.stages) - 1:
            return output

        loss = self.objective.loss(output, batch)
        if self.reports_loss:
            sums.loss.add_(self.objective.flatten(loss))
            if step is None and loss.by_label is not None:
                logits = output if isinstance(output, Tensor) else None
                sums.by_label.append(LabelScores(batch, loss.by_label, logits))
        return loss.total

    def _local_squared_gradient_norm(self) -> Tensor:
        """Return this rank's term of the squared norm of the whole model's gradient."""
        norms = [
            bucket.row_norms(bucket.gradients[bucket.owned])
            for bucket in self.buckets.trainable
            if bucket.is_first_replica  # so that no element counts twice
        ]
        if not norms:
            return torch.zeros((), device=self.device.torch_device)
        return torch.cat(norms).square().sum()

    def _clip_factor(self, gradient_norm: Tensor) -> Tensor | float:
        if not self.max_gradient_norm:
            return 1.0
        factor = (self.max_gradient_norm / (gradient_norm + 1e-6)).clamp(max=1)
        # A NaN would get into the buckets' padding, which no later step overwrites.
        return factor.nan_to_num()

    @property
    def reports_loss(self) -> bool:
        """Whether this is the one rank, of those with the same examples, that counts them."""
        is_last_stage = self.mesh.pp.rank == self.mesh.layout.pp - 1
        return is_last_stage and self.mesh.tp.rank == 0 and self.mesh.cp.rank == 0

    def empty_activations(self, batch: MicroBatch) -> Tensor:
        """Allocate what passes from one block to the next: [this rank's tokens, hidden size]."""
        tokens = len(batch.tokens) // (self.mesh.tp.size * self.mesh.cp.size)
        width = self.model.architecture.hidden_size
        return torch.empty(tokens, width, dtype=self.dtype, device=self.device.torch_device)

    # The weights between steps. Every rank must call these together.

    def wait_for_weights(self) -> None:
        """Finish now the gather that the last update left for the next forward pass."""
        with self.gather.during_passes():
            pass

    @contextmanager
    def current_weights(self) -> Iterator[None]:
        """Make the model's parameters current inside this block, under ZeRO-3 too.

        What is written into the trainable ones there reaches the master weights.
        """
        self.wait_for_weights()
        with whole_weights(self.buckets):
            yield

    def parameter_norm(self) -> float:
        """Compute the L2 norm of the whole model's master weights."""
        return math.sqrt(self._squared_parameter_norm(just_updated=False).cpu().item())

    def _squared_parameter_norm(self, just_updated: bool) -> Tensor:
        terms = []
        for bucket in self.buckets.all:
            known = self.optimizer.updated_squared_norm(bucket) if just_updated else None
            terms.append(bucket.squared_parameter_norm(known))
        squared_norm = torch.stack(terms).sum(0, keepdim=True)
        self.mesh.world.all_reduce(squared_norm)
        self.device.mark_step()  # a graph of its own, so that both callers share it
        return squared_norm


def _is_asked(should_stop: Callable[[], bool] | None) -> bool:
    return should_stop is not None and should_stop()


def _read_stats(scalars: Scalars, with_parameter_norm: bool) -> StepStats:
    """Wait for the device, and unpack the step's scalars."""
    parameter_norm = None
    if with_parameter_norm:
        # A run that only compiles computes arbitrary numbers, hence `abs`.
        parameter_norm = math.sqrt(abs(scalars.read("squared_parameter_norm")))
    return StepStats(
        loss=scalars.read("loss"),
        gradient_norm=scalars.read("gradient_norm"),
        count=scalars.read("count"),
        tokens=scalars.read("tokens"),
        parameter_norm=parameter_norm,
        stop_requested=scalars.read("stop") > 0,
        save_requested=scalars.read("save") > 0,
        loss_sums=[
            scalars.read("loss_sum"),
            scalars.read("count"),
            *scalars.read_list("metric_sums"),
        ],
        routing_sums=scalars.read_list("routing_sums"),
    )
