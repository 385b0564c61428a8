"""CUDA's attention kernels, by the formula.

Like the real ones, the backward pass relies on the output and the log-sum-exp that it is given,
and finds the dropout mask from a seed that the forward pass has returned.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch

from simulated_gpu.memory import NotSimulatedError

# For each operator, the index of its result that carries the seed.
FORWARD = {
    "_scaled_dot_product_flash_attention": 6,
    "_scaled_dot_product_efficient_attention": 2,
    "_scaled_dot_product_cudnn_attention": 6,
    "_flash_attention_forward": 2,
}
# For each operator, the name of its argument that carries the seed.
BACKWARD = {
    "_scaled_dot_product_flash_attention_backward": "philox_seed",
    "_scaled_dot_product_efficient_attention_backward": "philox_seed",
    "_scaled_dot_product_cudnn_attention_backward": "philox_seed",
    "_flash_attention_backward": "rng_state",
}
_NOT_SIMULATED = ("seqused_k", "alibi_slopes", "block_table", "q_descale")


@dataclass
class _Problem:
    """Attention within rows of equal length. Tensors are (..., heads, tokens, size)."""

    query: torch.Tensor
    key: torch.Tensor  # with as many heads as the query
    value: torch.Tensor
    arguments: dict
    generator: torch.Generator

    @property
    def scale(self):
        scale = self.arguments.get("scale")
        return self.query.shape[-1] ** -0.5 if scale is None else scale

    def scores(self):
        scores = self.query @ self.key.mT * self.scale
        bias = self.arguments.get("attn_bias")
        if bias is not None:
            scores = scores + bias

        behind = torch.arange(self.query.shape[-2])[:, None] - torch.arange(self.key.shape[-2])
        left = self.arguments.get("window_size_left")
        right = 0 if self.arguments.get("is_causal") else self.arguments.get("window_size_right")
        if left is not None and left >= 0:
            scores = scores.masked_fill(behind > left, -torch.inf)
        if right is not None and right >= 0:
            scores = scores.masked_fill(-behind > right, -torch.inf)
        return scores

    def dropout_factors(self, weights):
        rate = self.arguments.get("dropout_p", 0.0)
        if rate == 0:
            return 1.0
        is_kept = torch.rand(weights.shape, generator=self.generator) >= rate
        return is_kept / (1 - rate)

    def forward(self):
        scores = self.scores()
        log_sum = scores.logsumexp(-1)
        log_sum = log_sum.masked_fill(log_sum == -torch.inf, 0)  # a query that sees no key
        weights = (scores - log_sum[..., None]).exp()
        return (weights * self.dropout_factors(weights)) @ self.value, log_sum

    def backward(self, d_out, out, log_sum):
        weights = (self.scores() - log_sum[..., None]).exp()
        factors = self.dropout_factors(weights)
        d_value = (weights * factors).mT @ d_out
        d_weights = (d_out @ self.value.mT) * factors
        d_scores = weights * (d_weights - (d_out * out).sum(-1, keepdim=True))
        return d_scores @ self.key * self.scale, d_scores.mT @ self.query * self.scale, d_value


def forward(name, arguments, real_results):
    seed = int(torch.randint(2**31, ()))
    pieces = [problem.forward() for _, problem in _problems(name, arguments, seed)]
    outs, log_sums = zip(*pieces, strict=True)

    results = [None] * len(real_results)
    results[0] = _heads_first(name, torch.cat(outs, dim=-2))
    results[1] = _shaped_like(real_results[1], torch.cat(log_sums, dim=-1))
    if arguments.get("dropout_p"):
        results[FORWARD[name]] = torch.full(real_results[FORWARD[name]].shape, seed)
    return results


def backward(name, arguments, real_results):
    if len(real_results) > 3 and real_results[3] is not None:
        raise NotSimulatedError("The simulated GPU computes no gradient of attention's bias.")
    seed = int(arguments[BACKWARD[name]].flatten()[0]) if arguments["dropout_p"] else 0
    d_out = _heads_first(name, arguments["grad_out" if "grad_out" in arguments else "grad_out_"])
    out = _heads_first(name, arguments["out"])
    log_sum = arguments["logsumexp"].reshape(*out.shape[:-2], -1)

    pieces = []
    for rows, problem in _problems(name, arguments, seed):
        pieces.append(problem.backward(d_out[..., rows, :], out[..., rows, :], log_sum[..., rows]))

    results = [None] * len(real_results)
    for index, parts in enumerate(zip(*pieces, strict=True)):
        heads = _heads_first(name, real_results[index]).shape[-3]
        by_group = torch.cat(parts, dim=-2).unflatten(-3, (heads, -1))
        results[index] = _heads_first(name, by_group.sum(-3))
    return results


def _is_variable_length(name):
    return name.startswith("_flash")


def _heads_first(name, tensor):
    """Turn the variable-length kernel's (tokens, heads, size) round, or back again."""
    return tensor.transpose(-3, -2) if _is_variable_length(name) else tensor


def _problems(name, arguments, seed):
    """Yield each sequence's place among the queries and its problem, or one for a whole batch."""
    if any(arguments.get(option) is not None for option in _NOT_SIMULATED):
        raise NotSimulatedError(f"The simulated GPU's {name} takes none of {_NOT_SIMULATED}.")
    query, key, value = (_heads_first(name, arguments[part]) for part in ("query", "key", "value"))
    group_size = query.shape[-3] // key.shape[-3]
    key = key.repeat_interleave(group_size, dim=-3)
    value = value.repeat_interleave(group_size, dim=-3)
    generator = torch.Generator().manual_seed(seed)

    if not _is_variable_length(name):
        yield slice(query.shape[-2]), _Problem(query, key, value, arguments, generator)
        return
    for rows in _sequences(arguments):
        yield rows, _Problem(query[:, rows], key[:, rows], value[:, rows], arguments, generator)


def _sequences(arguments):
    query_edges = arguments["cum_seq_q"]
    if query_edges is None or not torch.equal(query_edges, arguments["cum_seq_k"]):
        raise NotSimulatedError("The simulated flash kernel needs cum_seq_q, and cum_seq_k alike.")
    edges = query_edges.tolist()
    covers_all = edges[0] == 0 and edges[-1] == len(arguments["query"])
    longest = min(arguments["max_q"], arguments["max_k"])
    if not covers_all or query_edges.diff().max() > longest:
        raise RuntimeError(f"The flash kernel would leave tokens unset: {edges}, up to {longest}.")
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _shaped_like(real, log_sum):
    """One kernel pads its rows, another adds a dimension, and some may be asked for none."""
    if real is None or real.numel() == 0:
        return None
    padding = real.shape[log_sum.dim() - 1] - log_sum.shape[-1]
    return torch.nn.functional.pad(log_sum, (0, padding)).reshape(real.shape)
