"""Spreading tokens to their experts' rows, and collecting the rows again."""

import torch

from loomtrain.models.expert_rows import ExpertRows

CHOICES = torch.tensor([[2, 0, 1], [1, 3, 2]])
# Sorted by expert. In bf16, 256 + 1 is 256, so only a sum in fp32 gives the first token 258.
ROWS = [[256.0], [1.0], [10.0], [1.0], [20.0], [30.0]]
SUMS = [[258.0], [60.0]]
TOKEN_OF_ROW = [[0.0], [0.0], [1.0], [0.0], [1.0], [1.0]]


def in_bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16, requires_grad=True)


def test_each_experts_rows_lie_together():
    assert ExpertRows(CHOICES).spread(in_bf16([[0.0], [1.0]])).tolist() == TOKEN_OF_ROW


def test_a_tokens_rows_are_summed_in_fp32():
    assert ExpertRows(CHOICES).collect(in_bf16(ROWS)).tolist() == SUMS


def test_the_gradients_of_a_tokens_rows_are_summed_in_fp32():
    tokens = in_bf16([[0.0], [1.0]])
    ExpertRows(CHOICES).spread(tokens).backward(in_bf16(ROWS))
    assert tokens.grad.tolist() == SUMS


def test_each_row_gets_the_gradient_of_its_token():
    rows = in_bf16(ROWS)
    ExpertRows(CHOICES).collect(rows).backward(in_bf16([[0.0], [1.0]]))
    assert rows.grad.tolist() == TOKEN_OF_ROW


def test_a_rank_may_get_no_token():
    by_expert = ExpertRows(CHOICES[:0])
    assert by_expert.collect(by_expert.spread(torch.zeros(0, 4))).shape == (0, 4)
