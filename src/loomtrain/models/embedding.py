"""Embeddings. Each takes the ids of all tokens, and gives this tensor-parallel rank's share."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loomtrain.models.context import ModelContext
from loomtrain.models.initializers import matrix_init
from loomtrain.models.layers import Layer, meta_parameter
from loomtrain.models.param_spec import Init, ParamSpec, Part, Role, TpSplit
from loomtrain.specs.families.architecture import Architecture

BY_TOKEN = TpSplit(dim=0)


class Embedding(Layer):
    """A small table, of positions or token types, that every rank holds whole.

    As in `transformers`, the padding row gets no gradient.
    """

    def __init__(
        self, rows: int, width: int, context: ModelContext, init: Init, pad_id: int | None = None
    ) -> None:
        super().__init__()
        self.tp = context.tp
        self.pad_id = pad_id
        self.weight = meta_parameter(rows, width)
        self.specs["weight"] = ParamSpec(Role.MATRIX, init)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(self.tp.local_tokens(ids), self.weight, self.pad_id)


class VocabParallel(Layer):
    """A matrix with a row for each token, of which this rank holds those from `first_row` on."""

    def __init__(self, vocab_size: int, width: int, context: ModelContext, init: Init) -> None:
        super().__init__()
        self.tp = context.tp
        self.first_row = BY_TOKEN.share(vocab_size, self.tp.rank, self.tp.size).start
        self.weight = meta_parameter(vocab_size, width)
        self.specs["weight"] = ParamSpec(Role.MATRIX, init, BY_TOKEN, part=Part.VOCABULARY)

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's row in this shard, and whether it has one. If not, its row is 0."""
        rows = tokens - self.first_row
        is_here = (rows >= 0) & (rows < len(self.weight))
        return rows * is_here, is_here


class VocabParallelEmbedding(VocabParallel):
    """Each rank looks up the tokens that it holds, with zeros for the rest, and the ranks sum."""

    def __init__(self, architecture: Architecture, context: ModelContext) -> None:
        init = matrix_init(architecture)
        super().__init__(architecture.vocab_size, architecture.hidden_size, context, init)
        self.pad_id = architecture.pad_id
        self._sparse_gradient_hook: Callable[[Tensor, Tensor], None] | None = None

    def register_sparse_gradient_hook(self, hook: Callable[[Tensor, Tensor], None]) -> None:
        """Give `hook` the rows that were looked up and their gradients, in each backward pass.

        The weight then gets no gradient from this layer. A dense one would be mostly zeros.
        """
        self._sparse_gradient_hook = hook

    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_here = self.locate(tokens)
        if self._sparse_gradient_hook is not None and self.tp.size > 1:
            # Any row serves for another rank's token. A GPU adds to a single one in turn.
            rows = torch.where(is_here, rows, tokens % len(self.weight))
        x = self._look_up(rows)  # (tokens, hidden)
        if self.pad_id is not None:
            # As in `transformers`, the padding row gets no gradient.
            is_padding = tokens == self.pad_id
            x = torch.where(is_padding[:, None], x.detach(), x)
        return self.tp.reduce_scatter(x * is_here[:, None])  # (tokens / tp, hidden)

    def _look_up(self, rows: Tensor) -> Tensor:
        if self._sparse_gradient_hook is None or not torch.is_grad_enabled():
            return functional.embedding(rows, self.weight)
        x = functional.embedding(rows, self.weight.detach()).requires_grad_()
        x.register_hook(partial(self._sparse_gradient_hook, rows))
        return x
