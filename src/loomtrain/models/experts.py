"""A mixture of experts in the place of a block's MLP.

No token is dropped, so a token's result does not depend on the others of its micro-batch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from loomtrain.data import MicroBatch
from loomtrain.kernels import Attend
from loomtrain.models.base import Block, Model
from loomtrain.models.context import ModelContext
from loomtrain.models.decoder import Decoder, DecoderBlock
from loomtrain.models.expert_rows import ExpertRows
from loomtrain.models.initializers import matrix_init, residual_init
from loomtrain.models.layers import ACTIVATIONS, Checkpointable, Dropout, Layer, meta_parameter
from loomtrain.models.param_spec import Init, ParamSpec, Role, TpSplit
from loomtrain.models.routing import Routing
from loomtrain.specs.families.architecture import Architecture


class ExpertMatrices(Layer):
    """One matrix of (hidden, inner) for each expert.

    They are stored one below the other, so that a rank's shard is still a rectangle: expert
    parallelism splits the rows, and tensor parallelism the columns.
    """

    def __init__(self, architecture: Architecture, init: Init) -> None:
        super().__init__()
        self.hidden_size = architecture.hidden_size
        rows = architecture.experts * architecture.hidden_size
        self.weight = meta_parameter(rows, architecture.expert_size)
        self.specs["weight"] = ParamSpec(Role.MATRIX, init, TpSplit(dim=1), expert_dim=0)

    def stacked(self) -> Tensor:
        """Return this rank's matrices as (experts / ep, hidden, inner / tp)."""
        return self.weight.unflatten(0, (-1, self.hidden_size))


class Experts(Checkpointable):
    """This rank's experts, each of which is a gated MLP."""

    checkpoint_name = "LlamaMLP"

    def __init__(self, architecture: Architecture, context: ModelContext) -> None:
        super().__init__(context)
        self.gate = ExpertMatrices(architecture, matrix_init(architecture))
        self.up = ExpertMatrices(architecture, matrix_init(architecture))
        self.down = ExpertMatrices(architecture, residual_init(architecture))
        self.activation = ACTIVATIONS[architecture.activation]
        self.dropout = Dropout(architecture.ffn_dropout, context)
        self.grouped_mm = context.kernels.grouped_mm
        self.group_ends = context.kernels.group_ends

    def compute(self, static_shapes: bool, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Return each token's weighted sum of its experts' outputs, as (tokens, hidden).

        `weights` and `choices` are (tokens, choices).
        """
        if static_shapes:
            return self.on_all_tokens(x, weights, choices)
        return self.on_chosen_tokens(x, weights, choices)

    def on_chosen_tokens(self, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Have each expert compute the tokens that chose it."""
        gate = self.gate.stacked()
        ends = self.group_ends(self._is_chosen(choices).sum(dim=(0, 1)), gate)
        by_expert = ExpertRows(choices)

        rows = by_expert.spread(x)  # (rows, hidden)
        gates = self.grouped_mm(rows, gate.mT, ends)  # (rows, inner)
        ups = self.grouped_mm(rows, self.up.stacked().mT, ends)
        inner = self.product(gates, ups, weights.flatten().index_select(0, by_expert.choice_of_row))
        outputs = self.grouped_mm(inner, self.down.stacked(), ends)  # (rows, hidden)
        return by_expert.collect(outputs)

    def on_all_tokens(self, x: Tensor, weights: Tensor, choices: Tensor) -> Tensor:
        """Have every expert compute every token, mostly with a weight of 0.

        So a choice that is not among this rank's experts adds nothing.
        """
        gates = x @ self.gate.stacked()  # (experts, tokens, inner)
        ups = x @ self.up.stacked()
        chosen_weights = self._is_chosen(choices) * weights[..., None]
        inner = self.product(gates, ups, chosen_weights.sum(dim=1).T)
        return torch.einsum("eti,ehi->th", inner, self.down.stacked())

    def _is_chosen(self, choices: Tensor) -> Tensor:
        """Return whether each choice is each of this rank's experts: (tokens, choices, experts)."""
        local_experts = torch.arange(len(self.gate.stacked()), device=choices.device)
        return choices[..., None] == local_experts

    def product(self, gates: Tensor, ups: Tensor, weights: Tensor) -> Tensor:
        inner = self.dropout(self.activation(gates) * ups)
        return inner * weights[..., None].to(ups.dtype)


class Router(Layer):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.weight = meta_parameter(architecture.experts, architecture.hidden_size)
        self.specs["weight"] = ParamSpec(Role.MATRIX, matrix_init(architecture))

    def forward(self, x: Tensor) -> Tensor:
        """Return the probabilities, as (tokens, experts). In bf16 many would tie, hence fp32."""
        return functional.linear(x.float(), self.weight.float()).softmax(dim=-1)


class SparseMLP(nn.Module):
    """A router and its experts. Like a dense MLP, it takes and gives (tokens / tp, hidden)."""

    def __init__(self, architecture: Architecture, layer: int, context: ModelContext) -> None:
        super().__init__()
        self.tp = context.tp
        self.ep = context.ep
        self.layer = layer
        self.expert_count = architecture.experts
        self.router = Router(architecture)
        self.experts = Experts(architecture, context)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        if self.training and routing.jitter:
            x = x * torch.empty_like(x).uniform_(1 - routing.jitter, 1 + routing.jitter)
        weights, choices = routing.route(self.layer, self.router(x))

        # Each rank routes its own tokens and tells the others, so the ranks cannot disagree.
        routes = self.tp.all_gather(torch.cat([weights, choices.float()], dim=1))
        weights, choices = routes.chunk(2, dim=1)  # both (tokens, choices)
        x = self.tp.all_gather(x)  # (tokens, hidden)

        static_shapes = routing.batch.static is not None
        local_experts = partial(self.experts, static_shapes)
        x = self.ep.run(local_experts, self.expert_count, x, weights, choices.detach().long())
        return self.tp.reduce_scatter(x)


class SparseBlock(DecoderBlock):
    """A block whose router and experts run after its halves: routes decide their shapes."""

    def post_attention(self, x: Tensor, attended: Tensor) -> Any:
        return self.add_attention(x, attended)

    def compute(  # type: ignore[override]
        self,
        x: Tensor,
        attend: Attend,
        rope: tuple[Tensor, ...],
        kept: Tensor | None,
        routing: Routing,
    ) -> Tensor:
        x, mlp_input = self.post_attention(x, self.self_attention(x, attend, rope))
        x = self.after_mlp(x, self.mlp(mlp_input, routing))
        if kept is None:
            return x
        return self.select(x, kept)  # only now, since all tokens count towards the balance


class SparseDecoder(Decoder):
    """A decoder in which some or all blocks have experts."""

    new_routing: Callable[[Model, MicroBatch], Routing] = Routing  # `verify` replaces it
    routing: Routing  # that of the latest forward pass

    def create_block(self, layer: int) -> Block:
        spec = self.architecture.layer_specs[layer]
        if not spec.sparse:
            return super().create_block(layer)
        mlp = SparseMLP(self.architecture, layer, self.context)
        return SparseBlock(self.architecture, spec, self.context, mlp)

    def forward(self, layers: range, x: Tensor | None, batch: MicroBatch) -> Any:
        self.routing = self.new_routing(self, batch)
        return super().forward(layers, x, batch)

    def run_block(
        self, layer: int, x: Tensor, attend: Attend, rope: tuple[Tensor, ...], kept: Tensor | None
    ) -> Tensor:
        if not self.architecture.layer_specs[layer].sparse:
            return super().run_block(layer, x, attend, rope, kept)
        # As an argument, since a block may be recomputed after later micro-batches have begun.
        return self.blocks[str(layer)](x, attend, rope, kept, self.routing)
