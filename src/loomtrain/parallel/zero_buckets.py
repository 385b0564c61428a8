"""The buckets of ZeRO-2 and ZeRO-3. zero.py decides when they reduce, gather and release."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from loomtrain.collectives.backends import Collectives
from loomtrain.kernels.gradient_fusion import GradientSum, add_to_rows
from loomtrain.parallel.bucket import Bucket, Wait
from loomtrain.parallel.gradient_accumulator import must_pass_through_autograd
from loomtrain.parallel.sharding import shape_of_slices


class _RowGradients(NamedTuple):
    shard_index: int
    rows: Tensor
    gradients: Tensor


class Zero2Bucket(Bucket):
    """A bucket whose `gradients` are only this rank's partition.

    The whole gradient exists only from one backward pass until its reduce-scatter.
    """

    collectives: Collectives
    _whole: Tensor | None  # one pass's gradients in fp32, laid out as the weights are

    def _allocate(self, dtype: torch.dtype) -> None:
        self.span = self.partition
        self.owned = slice(0, self.partition_size)
        gradients_size = self.partition_size if self.trainable else 0
        self.gradients = torch.zeros(gradients_size, device=self.mesh.device.torch_device)
        self._forget_pass()
        self._allocate_weights(dtype)

    def keep_rows(self, shard_index: int, rows: Tensor, gradients: Tensor) -> None:
        """Keep the gradients of some rows of an embedding until the next reduction."""
        self._row_gradients.append(_RowGradients(shard_index, rows, gradients))

    def lend(self, shard_index: int) -> GradientSum | None:
        """Let a kernel add a shard's gradient of this pass itself. It then gives autograd none."""
        if must_pass_through_autograd(self.parameters[shard_index]):
            return None
        is_started = shard_index in self._lent
        self._lent.add(shard_index)
        return GradientSum(self.view(self._whole_gradient(), shard_index), is_started)

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass has left gradients that are yet to be reduced."""
        if self._row_gradients or self._lent:
            return True
        return any(parameter.grad is not None for parameter in self.parameters)

    def start_reduction(self) -> None:
        by_rank = self._take_gradients().view(self.data.size, -1)
        wait = self.collectives.start_reduce_scatter(by_rank)

        def finish() -> None:
            if wait is not None:
                wait()
            self.gradients += by_rank[self.data.rank]

        self.pending_reduction = finish

    def _take_gradients(self) -> Tensor:
        """Remove the last pass's gradients, and return them laid out as the weights are."""
        flat = self._flatten_dense_gradients()
        for shard_index, rows, gradients in self._row_gradients:
            add_to_rows(self.view(flat, shard_index), rows, gradients)
        self._forget_pass()
        for parameter in self.parameters:
            parameter.grad = None
        return flat

    def _flatten_dense_gradients(self) -> Tensor:
        """Return the parameters' gradients end to end in fp32, with zeros where there is none."""
        first = self.parameters[0].grad
        if self._whole is None and first is not None and first.numel() == self.size:
            return first.float().reshape(-1)  # a large matrix fills the bucket, and is not copied

        flat = self._whole_gradient()
        stops = [*self.starts[1:], self.size]
        for index, (start, stop) in enumerate(zip(self.starts, stops, strict=True)):
            written = self._write_gradient(index, flat)
            if start + written < stop:
                flat[start + written : stop].zero_()
        return flat

    def _write_gradient(self, shard_index: int, flat: Tensor) -> int:
        """Complete a shard's gradient in `flat`, and return its size, or 0 if it has none."""
        parameter = self.parameters[shard_index]
        from_autograd = parameter.grad
        is_started = shard_index in self._lent
        if from_autograd is None:
            return parameter.numel() if is_started else 0
        if is_started:
            self.view(flat, shard_index).add_(from_autograd)
        else:
            self.view(flat, shard_index).copy_(from_autograd)
        return parameter.numel()

    def _whole_gradient(self) -> Tensor:
        if self._whole is None:
            self._whole = self.gradients.new_empty(self.size)
        return self._whole

    def _forget_pass(self) -> None:
        self._row_gradients: list[_RowGradients] = []
        self._whole = None
        self._lent: set[int] = set()  # the shards whose part of `_whole` has been written


class Zero3Bucket(Zero2Bucket):
    """A bucket that keeps only this rank's partition of the weights too, in `master`.

    `weights` lies in a buffer that other buckets use as well, so it is valid only while this one is
    gathered. Its place never changes, so the views that autograd has saved are right again after
    the next gather.
    """

    def _allocate_weights(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.is_gathered = False
        self._pending_gather: Wait | None = None
        master_dtype = torch.float32 if self.trainable else dtype
        self.master = self.gradients.new_zeros(self.partition_size, dtype=master_dtype)

        # Between gathers the parameters are NaN, lest a reader take another block's for theirs.
        nan = self.master.new_full((), torch.nan, dtype=dtype)
        self._absent = [nan.expand(shape_of_slices(shard.slices)) for shard in self.shards]
        self.parameters = [nn.Parameter(absent, self.trainable) for absent in self._absent]

    def place(self, weights: Tensor) -> None:
        """Say where the weights are to be gathered. It is called once, before any gather."""
        self.weights = weights
        self._gathered = self.views(weights)

    def start_gather(self) -> None:
        if self.is_gathered:
            return
        self.weights[self.partition] = self.master
        by_rank = self.weights.view(self.data.size, -1)
        self._pending_gather = self.collectives.start_all_gather(by_rank)
        self._point_parameters_at(self._gathered)
        self.is_gathered = True

    def finish_gather(self) -> None:
        if self._pending_gather is not None:
            self._pending_gather()
            self._pending_gather = None

    def release(self) -> None:
        """Leave the buffer to other buckets."""
        if not self.is_gathered:
            return
        self.finish_gather()
        self._point_parameters_at(self._absent)
        self.is_gathered = False

    @property
    def rounded(self) -> None:
        return None  # each gather rounds `master` anew

    def all_gather_params(self) -> None:
        self.release()  # they are gathered when a pass needs them

    def _point_parameters_at(self, tensors: list[Tensor]) -> None:
        for parameter, tensor in zip(self.parameters, tensors, strict=True):
            parameter.data = tensor
