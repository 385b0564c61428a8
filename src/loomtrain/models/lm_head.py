"""The projection to the vocabulary, fused with its cross-entropy.

The logits would be a step's largest tensor, so they never exist whole. Each tensor-parallel rank
computes those of its share of the vocabulary, for one chunk of tokens at a time.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loomtrain.data import IGNORE
from loomtrain.kernels.gradient_fusion import Claim, GradientSum, no_sum
from loomtrain.models.context import ModelContext
from loomtrain.models.embedding import BY_TOKEN, VocabParallel, VocabParallelEmbedding
from loomtrain.models.initializers import head_init
from loomtrain.models.layers import meta_parameter
from loomtrain.models.param_spec import ZEROS, Init, ParamSpec, Part, Role
from loomtrain.specs.families.architecture import Architecture
from loomtrain.utils.arithmetic import ceil_div, split_range

_FEWEST_ROWS_PER_CHUNK = 16


@dataclass(frozen=True)
class Softmax:
    """The losses of a chunk's labels, and their gradient with respect to this rank's logits.

    That gradient is `slopes * scale`. The two stay apart, so that `scale` can be applied to tensors
    that are smaller than the logits.
    """

    losses: Tensor  # (chunk,)
    slopes: Tensor  # (chunk, vocabulary / tp)
    scale: Tensor  # (chunk, 1)


class VocabParallelLinear(VocabParallel):
    """The last layer of a language model. It returns `Logits`, from which a task takes its loss."""

    def __init__(
        self, vocab_size: int, width: int, context: ModelContext, init: Init, bias: bool = False
    ) -> None:
        super().__init__(vocab_size, width, context, init)
        self.cp = context.cp
        self.kernels = context.kernels
        fitting_rows = self.kernels.logits_per_chunk * self.tp.size // vocab_size
        self.rows_per_chunk = max(_FEWEST_ROWS_PER_CHUNK, fitting_rows)
        self.borrow_gradient_sum: Claim = no_sum  # the buckets may replace it

        self.bias: nn.Parameter | None = None
        if bias:
            self.bias = meta_parameter(vocab_size)
            self.specs["bias"] = ParamSpec(Role.BIAS, ZEROS, BY_TOKEN, part=Part.VOCABULARY)

    def tie_to(self, embedding: VocabParallelEmbedding) -> None:
        self.weight = embedding.weight
        self.specs["weight"] = embedding.specs["weight"]

    def forward(self, hidden: Tensor) -> "Logits":
        return Logits(self.tp.all_gather(hidden), self)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's share of the vocabulary, (chunk, vocabulary / tp)."""
        return self.kernels.linear(hidden, self.weight, self.bias)

    def softmax(self, logits: Tensor, labels: Tensor) -> Softmax:
        """Compute a chunk's cross-entropy, with two small all-reduces. The logits are used up."""
        label_columns, is_here = self.locate(labels[:, None])  # both (chunk, 1)
        # By indexing, since `scatter_` would copy bf16 logits.
        rows = torch.arange(len(labels), device=labels.device)[:, None]
        at_labels = (rows, label_columns)

        # Every logit is taken relative to its row's highest, so that no power overflows.
        highest = self.tp.all_reduce_max(logits.amax(dim=1, keepdim=True).float())
        label_logits = (logits[at_labels] - highest) * is_here  # one rank has each label
        powers, power_sums = self.exponentiate(logits, highest)
        label_logits, power_sums = self.tp.all_reduce_sum(torch.stack([label_logits, power_sums]))

        # The gradient is softmax - one_hot(label), or (powers - sum * one_hot(label)) / sum.
        slopes = powers
        label_slopes = (label_logits.exp() - power_sums).to(slopes.dtype)
        slopes[at_labels] = torch.where(is_here, label_slopes, slopes[at_labels])

        has_label = labels != IGNORE
        losses = (power_sums.log() - label_logits)[:, 0] * has_label
        return Softmax(losses, slopes, scale=has_label[:, None] / power_sums)

    def exponentiate(self, logits: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
        """Return `exp(logits - highest)`, and each row's sum in fp32. The logits are used up.

        This is the loss's pass over the logits, and so the part of it that is compiled.
        """
        powers = logits.float().sub_(highest).exp_()
        return powers.to(logits.dtype), powers.sum(dim=1, keepdim=True)

    def argmax(self, logits: Tensor) -> Tensor:
        """Return each row's first token with the highest logit of all ranks.

        In bf16 ties are common, so it matters that every layout breaks them alike.
        """
        local_highest, columns = logits.max(dim=1)
        highest = self.tp.all_reduce_max(local_highest.float().clone())
        tokens = (columns + self.first_row).float()
        # The lowest of the candidates is the highest of their negatives.
        negated = torch.where(local_highest == highest, -tokens, -torch.inf)
        return -self.tp.all_reduce_max(negated)


def create_lm_output(
    architecture: Architecture, context: ModelContext, embedding: VocabParallelEmbedding, bias: bool
) -> VocabParallelLinear:
    """Create the projection to the vocabulary. A tied one shares the weight of `embedding`."""
    output = VocabParallelLinear(
        architecture.vocab_size, architecture.hidden_size, context, head_init(architecture), bias
    )
    if architecture.tied:
        output.tie_to(embedding)
    return output


@dataclass(frozen=True)
class Logits:
    """Logits that are yet to be computed. Its methods take the labels of the whole micro-batch."""

    hidden: Tensor  # (this context-parallel rank's positions, hidden)
    output: VocabParallelLinear

    def cross_entropy(self, labels: Tensor, is_whole_loss: bool = False) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and how many labels were the argmax.

        Training logs no accuracy, so with gradients on that count is 0. `is_whole_loss` promises
        that the backward pass will start from this very sum, with no factor.
        """
        if not torch.is_grad_enabled():
            losses, hits = self.label_losses(labels)
            return losses.sum(), hits
        output = self.output
        local_labels = output.cp.local_tokens(labels)
        total = _CrossEntropy.apply(
            self.hidden, output.weight, output.bias, local_labels, output, is_whole_loss
        )
        if output.cp.size > 1:
            total = output.cp.all_gather_for_loss(total[None]).sum()
        return total, labels.new_zeros(())

    def label_losses(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each label's loss, and how many labels were the argmax, without gradients."""
        output = self.output
        local_labels = output.cp.local_tokens(labels)
        hits = labels.new_zeros(())

        # A function, so that one chunk's logits are freed before the next chunk's are made.
        def losses_of(chunk: slice) -> Tensor:
            logits = output.logits(self.hidden[chunk])
            is_hit = output.argmax(logits) == local_labels[chunk]
            hits.add_(is_hit.sum())
            return output.softmax(logits, local_labels[chunk]).losses

        losses = torch.cat([losses_of(chunk) for chunk in _chunks(self.hidden, output)])
        if output.cp.size == 1:
            return losses, hits
        hits_by_rank = output.cp.all_gather_for_loss(hits.float()[None])
        return output.cp.all_gather_for_loss(losses), hits_by_rank.sum()

    def log_probabilities(self, labels: Tensor) -> Tensor:
        """Return the log-probability of each label, or 0 where the label is IGNORE."""
        output = self.output
        local_labels = output.cp.local_tokens(labels)
        local_values = _LogProbabilities.apply(
            self.hidden, output.weight, output.bias, local_labels, output
        )
        return output.cp.all_gather_for_loss(local_values)


def _chunks(hidden: Tensor, output: VocabParallelLinear) -> list[slice]:
    """Split the positions into chunks of equal size.

    A last chunk of only a few rows would still read the whole weight three times.
    """
    count = ceil_div(len(hidden), output.rows_per_chunk)
    chunks = [split_range(len(hidden), index, count) for index in range(count)]
    return [slice(chunk.start, chunk.stop) for chunk in chunks]


class _Gradients:
    """The loss's gradients for the hidden states, the weight and the bias, made chunk by chunk.

    Those of the weight and the bias are summed in fp32. They stay None for a frozen parameter.
    If they `are_final`, and so need no further factor, the weight's may go straight to its sum.
    """

    def __init__(self, hidden: Tensor, output: VocabParallelLinear, are_final: bool) -> None:
        self.hidden = hidden
        self.output = output
        self.are_final = are_final
        self.d_hidden = torch.empty_like(hidden)
        self.d_weight: Tensor | None = None  # for autograd
        self.weight_sum: Tensor | None = None  # that same tensor, or the step's sum
        self.d_bias: Tensor | None = None
        if output.bias is not None and output.bias.requires_grad:
            self.d_bias = hidden.new_zeros(len(output.weight), dtype=torch.float32)

    def add(self, chunk: slice, softmax: Softmax, factors: Tensor | float = 1.0) -> None:
        """Add the gradients of a chunk's losses, which `factors`, as (chunk, 1), weighs."""
        mm = self.output.kernels.mm
        weight = self.output.weight
        slopes = softmax.slopes
        scale = softmax.scale * factors

        mm(slopes, weight, self.d_hidden[chunk]).mul_(scale)
        if self.d_bias is not None:
            mm(scale.to(slopes.dtype).T, slopes, self.d_bias[None], add=True)
        if not weight.requires_grad:
            return
        scaled_hidden = (self.hidden[chunk] * scale).to(slopes.dtype)
        is_started = True
        if self.weight_sum is None:
            self.weight_sum, is_started = self._find_weight_sum()
        mm(slopes.T, scaled_hidden, self.weight_sum, add=is_started)

    def _find_weight_sum(self) -> GradientSum:
        borrowed = self.output.borrow_gradient_sum() if self.are_final else None
        if borrowed is not None:
            return borrowed
        self.d_weight = torch.empty_like(self.output.weight, dtype=torch.float32)
        return GradientSum(self.d_weight, is_started=False)  # which spares filling it with zeros

    def as_tuple(self) -> tuple[Tensor | None, ...]:
        return self.d_hidden, self.d_weight, self.d_bias


# Both functions read the weight and the bias from `output`. They take them as arguments too, so
# that autograd hands their gradients on.


class _CrossEntropy(torch.autograd.Function):
    """The sum of the labels' losses.

    The gradient of a sum is known up to one factor, so it is made in the forward pass, while each
    chunk's logits are still at hand.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        output: VocabParallelLinear,
        is_whole_loss: bool,
    ) -> Tensor:
        gradients = _Gradients(hidden, output, are_final=is_whole_loss)

        # A function, so that one chunk's logits are freed before the next chunk's are made.
        def losses_of(chunk: slice) -> Tensor:
            softmax = _softmax_of(chunk, hidden, labels, output)
            gradients.add(chunk, softmax)
            return softmax.losses

        total = torch.cat([losses_of(chunk) for chunk in _chunks(hidden, output)]).sum()
        ctx.gradients = gradients.as_tuple()
        ctx.are_final = gradients.are_final
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None  # the graph may outlive this pass
        for gradient in gradients:
            if gradient is not None and not ctx.are_final:
                gradient.mul_(d_total)
        return *gradients, None, None, None


class _LogProbabilities(torch.autograd.Function):
    """The log-probability of each label.

    Each label's factor is known only later, so the backward pass computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        output: VocabParallelLinear,
    ) -> Tensor:
        ctx.save_for_backward(hidden, labels)
        ctx.output = output
        losses = [
            _softmax_of(chunk, hidden, labels, output).losses for chunk in _chunks(hidden, output)
        ]
        return -torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, d_log_probabilities: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels = ctx.saved_tensors
        output = ctx.output
        gradients = _Gradients(hidden, output, are_final=True)
        for chunk in _chunks(hidden, output):
            d_losses = -d_log_probabilities[chunk, None]
            gradients.add(chunk, _softmax_of(chunk, hidden, labels, output), d_losses)
        return *gradients.as_tuple(), None, None


def _softmax_of(
    chunk: slice, hidden: Tensor, labels: Tensor, output: VocabParallelLinear
) -> Softmax:
    return output.softmax(output.logits(hidden[chunk]), labels[chunk])
