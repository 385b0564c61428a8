"""Attention over sequences that lie end to end, through a kernel such as SDPA that needs rows of equal length."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from loomtrain.data.batch import StaticShape
from loomtrain.utils.transfer import to_device

# query, key, value as (rows, heads, length, size); a boolean mask or None; causal; dropout
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float], Tensor]

_SHORTEST_IN_GROUP = 0.6  # of its longest: less pads more, more calls the kernel more often


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, rate: float) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, rate, is_causal=causal, enable_gqa=grouped)


def sdpa_attention(
    lengths: Sequence[int], causal: bool, device: torch.device, static: StaticShape | None = None, kernel: Kernel = sdpa
) -> "StaticAttention | PaddedAttention":
    if static:
        return StaticAttention(lengths, causal, kernel, device, static)
    return PaddedAttention(lengths, causal, kernel, device)


def repeat_kv(query: Tensor, *shared: Tensor) -> list[Tensor]:
    """Keys and values for a kernel that wants as many heads of them as of queries. Heads are the second dimension."""
    copies = query.shape[1] // shared[0].shape[1]
    return [each.repeat_interleave(copies, 1) if copies > 1 else each for each in shared]


class StaticAttention:
    """For sequences that fill rows of one length. Only the mask's values change from one micro-batch to the next."""

    def __init__(self, lengths: Sequence[int], causal: bool, kernel: Kernel, device: torch.device, static: StaticShape):
        self.causal, self.kernel, self.rows = causal and not static.masked, kernel, static.rows
        self.mask: Tensor | None = None
        if static.masked:
            ids = to_device(np.repeat(np.arange(len(lengths)), lengths).reshape(static.rows, 1, -1), device)
            self.mask = ids[..., None] == ids[:, :, None]
            if causal:
                positions = torch.arange(static.length, device=device)
                self.mask = self.mask & (positions[:, None] >= positions)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        query, key, value = (each.unflatten(0, (self.rows, -1)).transpose(1, 2) for each in (query, key, value))
        return self.kernel(query, key, value, self.mask, self.causal, dropout).transpose(1, 2).flatten(0, 1).flatten(1)


class PaddedAttention:
    """Made once for a micro-batch and called by every layer, on tensors of (tokens, heads, size).

    Sequences of similar length are padded to rows together; a block-diagonal mask would be many times slower.
    """

    def __init__(self, lengths: Sequence[int], causal: bool, kernel: Kernel, device: torch.device) -> None:
        self.causal, self.kernel = causal, kernel
        self.shapes = [(len(lengths), lengths[0])]
        self.masks: list[Tensor | None] = [None]
        self.to_rows: Tensor | None = None
        self.to_tokens: Tensor | None = None
        if len(set(lengths)) > 1:
            self._group(np.array(lengths), device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        groups = zip(self._rows(query), self._rows(key), self._rows(value), self.masks, strict=True)
        outputs = [self.kernel(*group, self.causal, dropout).transpose(1, 2) for group in groups]
        flat = [output.reshape(-1, query.shape[1] * query.shape[2]) for output in outputs]
        return flat[0] if self.to_tokens is None else torch.cat(flat).index_select(0, self.to_tokens)

    def _rows(self, tokens: Tensor) -> list[Tensor]:
        parts: Sequence[Tensor] = [tokens]
        if self.to_rows is not None:
            parts = tokens.index_select(0, self.to_rows).split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]

    def _group(self, lengths: np.ndarray, device: torch.device) -> None:
        starts = lengths.cumsum() - lengths
        waiting = np.argsort(-lengths, kind="stable")
        self.shapes, self.masks, sources, reals = [], [], [], []
        while len(waiting):
            longest = int(lengths[waiting[0]])
            members, waiting = np.split(waiting, [(lengths[waiting] >= _SHORTEST_IN_GROUP * longest).sum()])
            real = np.arange(longest) < lengths[members, None]
            # Padding follows the real tokens, so a causal mask already hides it.
            masked = not (self.causal or real.all())
            self.shapes.append(real.shape)
            self.masks.append(to_device(real[:, None, None], device) if masked else None)
            sources.append((starts[members, None] + np.arange(longest) * real).ravel())
            reals.append(real.ravel())
        to_rows, slots = np.concatenate(sources), np.flatnonzero(np.concatenate(reals))
        self.to_rows = to_device(to_rows, device)
        self.to_tokens = to_device(slots[np.argsort(to_rows[slots])], device)
