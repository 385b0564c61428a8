"""Attention over sequences that lie end to end, through a kernel that needs rows of equal length.

The model's tensors are (tokens, heads, size). A kernel such as torch's SDPA takes (rows, heads,
length, size), so the tokens are arranged in rows for it, and the result is laid end to end again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from loomtrain.data.batch import StaticShape
from loomtrain.data.transfer import to_device
from loomtrain.kernels.window import SlidingWindow

# Takes query, key and value in rows; a mask that is boolean, to be added, or None; whether
# attention is causal; and the dropout rate.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float], Tensor]
# A kernel that has been given its mask: it takes query, key and value in rows, and the rate.
_MaskedKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]

# A group's shortest sequence, as a share of its longest. Less pads more; more makes more calls.
_SHORTEST_IN_GROUP = 0.6


def sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, rate: float
) -> Tensor:
    """Call torch's kernel. Keys and values may have fewer heads than the queries."""
    has_grouped_heads = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, rate, is_causal=causal, enable_gqa=has_grouped_heads
    )


def repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return keys and values with as many heads as the queries. Heads are the second dimension."""
    copies = query.shape[1] // key.shape[1]
    if copies == 1:
        return key, value
    return key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)


def sdpa_attention(
    lengths: Sequence[int],
    causal: bool,
    device: torch.device,
    static: StaticShape | None = None,
    window: int | None = None,
    kernel: Kernel = sdpa,
) -> "StaticAttention | PaddedAttention":
    """Prepare attention for one micro-batch. Every layer then calls the result."""
    if static is not None:
        return StaticAttention(lengths, causal, window, kernel, device, static)
    return PaddedAttention(lengths, causal, window, kernel, device)


class StaticAttention:
    """Attention for sequences that fill rows of one length.

    Only the mask's values change from one micro-batch to the next, so one graph serves them all.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        causal: bool,
        window: int | None,
        kernel: Kernel,
        device: torch.device,
        static: StaticShape,
    ) -> None:
        self.shape = (static.rows, -1)

        sequence_ids = None  # (rows, length)
        if static.masked:
            sequence_of_token = np.repeat(np.arange(len(lengths)), lengths)
            sequence_ids = to_device(sequence_of_token.reshape(self.shape), device)

        self.kernel: _MaskedKernel
        if window and window < static.length:
            sliding_window = SlidingWindow(static.length, window, causal, sequence_ids, device)
            self.kernel = partial(sliding_window, kernel)
        elif sequence_ids is None:
            self.kernel = _with_mask(kernel, None, causal)
        else:
            mask = _same_sequence_mask(sequence_ids, causal)
            self.kernel = _with_mask(kernel, mask, causal=False)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        query = _as_rows(query, self.shape)
        key = _as_rows(key, self.shape)
        value = _as_rows(value, self.shape)
        return _as_tokens(self.kernel(query, key, value, rate))


class PaddedAttention:
    """Attention for sequences of any lengths.

    Those of similar length form a group, which is padded to rows and takes one call of the kernel.
    A single row with a block-diagonal mask would be many times slower.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        causal: bool,
        window: int | None,
        kernel: Kernel,
        device: torch.device,
    ) -> None:
        # A slot is a place in the rows of all groups, counted through. If the lengths are equal,
        # slots and tokens are the same, and these two stay None.
        self.token_of_slot: Tensor | None = None
        self.slot_of_token: Tensor | None = None

        if len(set(lengths)) == 1:
            real_slots = [np.ones((len(lengths), lengths[0]), dtype=bool)]
        else:
            padding = _pad_in_groups(np.array(lengths))
            real_slots = padding.real_slots
            self.token_of_slot = to_device(padding.token_of_slot, device)
            self.slot_of_token = to_device(padding.slot_of_token, device)

        self.shapes = [is_real.shape for is_real in real_slots]
        self.kernels = [
            _kernel_for_group(kernel, is_real, causal, window, device) for is_real in real_slots
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        queries = self._in_groups(query)
        keys = self._in_groups(key)
        values = self._in_groups(value)
        outputs = []
        for group, kernel in enumerate(self.kernels):
            output = kernel(queries[group], keys[group], values[group], rate)
            outputs.append(_as_tokens(output))

        if self.slot_of_token is None:
            return outputs[0]
        return torch.cat(outputs).index_select(0, self.slot_of_token)

    def _in_groups(self, tokens: Tensor) -> list[Tensor]:
        """Turn (tokens, heads, size) into (rows, heads, length, size) for each group."""
        if self.token_of_slot is None:
            return [_as_rows(tokens, self.shapes[0])]
        slots = tokens.index_select(0, self.token_of_slot)
        groups = slots.split([rows * length for rows, length in self.shapes])
        return [_as_rows(group, shape) for group, shape in zip(groups, self.shapes, strict=True)]


@dataclass(frozen=True)
class _Padding:
    real_slots: list[np.ndarray]  # for each group (rows, length): False where a slot is padding
    token_of_slot: np.ndarray  # a slot of padding repeats the first token of its row
    slot_of_token: np.ndarray


def _pad_in_groups(lengths: np.ndarray) -> _Padding:
    first_tokens = lengths.cumsum() - lengths
    real_slots = []
    tokens_of_groups = []

    ungrouped = np.argsort(-lengths, kind="stable")  # the sequences, longest first
    while len(ungrouped) > 0:
        longest = int(lengths[ungrouped[0]])
        group_size = np.count_nonzero(lengths[ungrouped] >= _SHORTEST_IN_GROUP * longest)
        members = ungrouped[:group_size]
        ungrouped = ungrouped[group_size:]

        positions = np.arange(longest)
        is_real = positions < lengths[members, None]
        real_slots.append(is_real)
        tokens_of_groups.append(first_tokens[members, None] + np.where(is_real, positions, 0))

    token_of_slot = np.concatenate(tokens_of_groups, axis=None)
    filled_slots = np.flatnonzero(np.concatenate(real_slots, axis=None))
    slot_of_token = filled_slots[np.argsort(token_of_slot[filled_slots])]
    return _Padding(real_slots, token_of_slot, slot_of_token)


def _kernel_for_group(
    kernel: Kernel, is_real: np.ndarray, causal: bool, window: int | None, device: torch.device
) -> _MaskedKernel:
    """Return the kernel for one group's rows. `is_real`, (rows, length), is False for padding."""
    # Padding follows the real tokens, so a causal mask already hides it.
    visible = None
    if not causal and not is_real.all():
        visible = to_device(is_real, device)

    length = is_real.shape[1]
    if window and window < length:
        # The window takes the real tokens and the padding for two sequences.
        return partial(SlidingWindow(length, window, causal, visible, device), kernel)
    if visible is None:
        return _with_mask(kernel, None, causal)
    return _with_mask(kernel, visible[:, None, None], causal)


def _same_sequence_mask(sequence_ids: Tensor, causal: bool) -> Tensor:
    """Return (rows, 1, queries, keys), which is True where the query sees the key."""
    mask = sequence_ids[:, None, :, None] == sequence_ids[:, None, None]
    if not causal:
        return mask
    positions = torch.arange(sequence_ids.shape[1], device=sequence_ids.device)
    return mask & (positions[:, None] >= positions)


def _with_mask(kernel: Kernel, mask: Tensor | None, causal: bool) -> _MaskedKernel:
    def masked_kernel(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        return kernel(query, key, value, mask, causal, rate)

    return masked_kernel


def _as_rows(tokens: Tensor, rows_and_length: tuple[int, ...]) -> Tensor:
    """View (rows * length, heads, size) as (rows, heads, length, size)."""
    return tokens.view(*rows_and_length, *tokens.shape[1:]).transpose(1, 2)


def _as_tokens(rows: Tensor) -> Tensor:
    """Turn (rows, heads, length, size) into (rows * length, heads * size)."""
    _, heads, _, size = rows.shape
    return rows.transpose(1, 2).reshape(-1, heads * size)
