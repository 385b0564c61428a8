"""A row for each choice of an expert, sorted so that each expert's rows lie together.

Spreading tokens to their rows, and collecting the rows again, are each other's gradient. Both only
read by index. Adding by index would use atomics on a GPU, in bf16 and in an order that varies.
"""

from typing import Any

import torch
from torch import Tensor

from loomtrain.kernels.grouped_mm import order_by_group


class ExpertRows:
    def __init__(self, choices: Tensor) -> None:
        """`choices` holds the numbers of each token's experts, as (tokens, choices)."""
        self.choice_of_row = order_by_group(choices.flatten())
        self._token_of_row = self.choice_of_row // choices.shape[1]
        rows = torch.arange(choices.numel(), device=choices.device)
        row_of_choice = torch.empty_like(rows).scatter_(0, self.choice_of_row, rows)
        self._rows_of_token = row_of_choice.view_as(choices)

    def spread(self, tokens: Tensor) -> Tensor:
        """Copy each token to its rows: from (tokens, hidden) to (rows, hidden)."""
        return _Spread.apply(tokens, self._token_of_row, self._rows_of_token)

    def collect(self, rows: Tensor) -> Tensor:
        """Sum each token's rows in fp32: from (rows, hidden) to (tokens, hidden)."""
        return _Collect.apply(rows, self._token_of_row, self._rows_of_token)


def _sum_by_token(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    by_choice = rows.index_select(0, rows_of_token.flatten())
    by_token = by_choice.view(*rows_of_token.shape, rows.shape[1])  # (tokens, choices, hidden)
    return by_token.sum(dim=1)  # torch sums bf16 in fp32, and rounds once


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return tokens.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        [rows_of_token] = ctx.saved_tensors
        return _sum_by_token(d_rows, rows_of_token), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_by_token(rows, rows_of_token)

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor) -> tuple[Tensor | None, ...]:
        [token_of_row] = ctx.saved_tensors
        return d_tokens.index_select(0, token_of_row), None, None
