"""The part of Triton's language that Inductor writes, on the CPU. A block is a torch tensor."""

from dataclasses import dataclass

import torch

from simulated_gpu.memory import NotSimulatedError, flat_on_host, is_on_gpu


@dataclass(frozen=True)
class Pointers:
    """A block of addresses in one tensor's storage."""

    memory: torch.Tensor  # flat, from the tensor's first element to the end of the storage
    offsets: torch.Tensor

    def __add__(self, offsets):
        return Pointers(self.memory, self.offsets + offsets)

    def active(self, mask, *blocks):
        """Return the mask in the shape of all, and then the offsets and blocks where it is set."""
        mask = torch.tensor(True) if mask is None else torch.as_tensor(mask)
        mask, *blocks = torch.broadcast_tensors(mask, self.offsets, *map(torch.as_tensor, blocks))
        offsets, *blocks = (block[mask] for block in blocks)
        if ((offsets < 0) | (offsets >= len(self.memory))).any():
            raise RuntimeError("CUDA error: an illegal memory access in a generated kernel")
        return mask, offsets, *blocks


def argument(value):
    """Return what a kernel sees of an argument."""
    if is_on_gpu(value):
        elements = value.untyped_storage().nbytes() // value.element_size()
        rest_of_storage = value.as_strided([max(0, elements - value.storage_offset())], [1])
        return Pointers(flat_on_host(rest_of_storage), torch.tensor(0))
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64)
    return torch.as_tensor(value)


class _Module:
    def __init__(self, name, /, **members):
        self._name = name
        vars(self).update(members)

    def __getattr__(self, member):
        raise NotSimulatedError(
            f"The simulated GPU lacks {self._name}.{member}, which a generated kernel uses. "
            "Add it to tests/simulated_gpu/triton_language.py."
        )


def _load(pointers, mask=None, other=None, eviction_policy="", cache_modifier=""):
    mask, offsets = pointers.active(mask)
    if other is None:  # then a masked element is undefined
        other = torch.nan if pointers.memory.is_floating_point() else 0
    block = torch.full(mask.shape, other, dtype=pointers.memory.dtype)
    return block.masked_scatter_(mask, pointers.memory[offsets])


def _store(pointers, block, mask=None):
    _, offsets, block = pointers.active(mask, block)
    pointers.memory[offsets] = block.to(pointers.memory.dtype)


def _atomic_add(pointers, block, mask=None, sem=None):
    _, offsets, block = pointers.active(mask, block)
    pointers.memory.index_add_(0, offsets, block.to(pointers.memory.dtype))


def _device_assert(condition, message):
    if not torch.as_tensor(condition).all():
        raise RuntimeError(f"CUDA error: device-side assert triggered: {message}")


def _full(shape, value, dtype):
    return torch.as_tensor(value, dtype=dtype).expand([int(size) for size in shape])


def _broadcast_to(block, shape):
    return torch.as_tensor(block).broadcast_to([int(size) for size in shape])


def _where(condition, first, second):
    return torch.where(torch.as_tensor(condition).bool(), first, second)


def _quotient(dividend, divisor):
    return torch.div(torch.as_tensor(dividend), divisor, rounding_mode="trunc")


def _remainder(dividend, divisor):
    return torch.fmod(torch.as_tensor(dividend), divisor)


def _range(start, stop, step, num_stages=None):
    return range(start, stop, step)


def _uniform(seed, offsets):
    """A function of the seed and the offset alone, as Philox is, so recomputing gives the same."""
    generator = torch.Generator().manual_seed(int(seed.flatten()[0]))
    offsets = offsets.long()
    return torch.rand(int(offsets.max()) + 1, generator=generator)[offsets]


def _associative_scan(blocks, axis, combine):
    steps = zip(*(block.unbind(axis) for block in blocks), strict=True)
    totals = [next(steps)]
    for step in steps:
        total = combine(*totals[-1], *step)
        totals.append(total if isinstance(total, tuple) else (total,))
    return tuple(torch.stack(parts, axis) for parts in zip(*totals, strict=True))


def _welford_reduce(value, mean, m2, weight, is_first):
    if is_first:
        return value, torch.zeros_like(m2), torch.ones_like(weight)
    new_mean = mean + (value - mean) / (weight + 1)
    return new_mean, m2 + (value - mean) * (value - new_mean), weight + 1


def _welford(mean, m2, weight, axis):
    total = weight.sum(axis, keepdim=True)
    overall_mean = (mean * weight).sum(axis, keepdim=True) / total
    overall_m2 = (m2 + weight * (mean - overall_mean).square()).sum(axis)
    return overall_mean.squeeze(axis), overall_m2, total.squeeze(axis)


def _rescaling(old_max, new_max):
    return torch.where(new_max == -torch.inf, 1.0, (old_max - new_max).exp())


def _online_softmax_combine(old_max, old_sum, value, use_fast_math):
    new_max = torch.maximum(old_max, value)
    return new_max, old_sum * _rescaling(old_max, new_max) + _rescaling(value, new_max)


def _online_softmax_reduce(maxima, sums, axis, use_fast_math):
    overall = maxima.amax(axis, keepdim=True)
    return overall.squeeze(axis), (sums * _rescaling(maxima, overall)).sum(axis)


def _sort_with_index(block, indices, length, axis, stable=False, descending=False):
    """Sort the first `length` elements, and leave the padding after them."""
    block, indices = torch.broadcast_tensors(block, indices)
    width = block.shape[axis]
    length = width if length is None else int(length)
    order = block.narrow(axis, 0, length).argsort(stable=True, dim=axis, descending=descending)
    padding = indices.narrow(axis, length, width - length).long()
    order = torch.cat([order, padding], axis)
    return block.gather(axis, order), indices.gather(axis, order)


def _on_blocks(function):
    """Let a function of tensors take Python's numbers too."""
    return lambda *operands: function(*map(torch.as_tensor, operands))


_SAME_IN_TORCH = """abs ceil cos erf exp exp2 expm1 floor fmod isinf isnan log log1p log2 maximum
    minimum pow rsqrt sigmoid signbit sin sqrt tanh trunc""".split()  # noqa: SIM905
_MATH = {name: _on_blocks(getattr(torch, name)) for name in _SAME_IN_TORCH}
_MATH |= {
    "sqrt_rn": _MATH["sqrt"],
    "div_rn": _on_blocks(torch.div),
    "mul_rn": _on_blocks(torch.mul),
    "nearbyint": _on_blocks(torch.round),
    "fma": lambda first, second, addend: first * second + addend,
}
_TYPE_NAMES = ("int8", "uint8", "int16", "int32", "int64", "float16", "bfloat16", "float32")
_TYPES = {name: getattr(torch, name) for name in (*_TYPE_NAMES, "float64")}
# torch computes nothing with uint32, which Inductor uses only for the offsets of random numbers.
_TYPES |= {"int1": torch.bool, "uint32": torch.int64}

_LANGUAGE = _Module(
    "tl",
    **_MATH,
    **_TYPES,
    arange=lambda start, stop: torch.arange(start, stop, dtype=torch.int32),
    associative_scan=_associative_scan,
    atomic_add=_atomic_add,
    broadcast_to=_broadcast_to,
    cast=lambda block, dtype: torch.as_tensor(block).to(dtype),
    constexpr=int,
    debug_barrier=lambda: None,
    device_assert=_device_assert,
    full=_full,
    load=_load,
    num_programs=lambda axis: torch.tensor(1, dtype=torch.int32),
    program_id=lambda axis: torch.tensor(0, dtype=torch.int32),
    rand=_uniform,
    range=_range,
    reshape=torch.reshape,
    store=_store,
    sum=torch.sum,
    where=_where,
    zeros=lambda shape, dtype: _full(shape, 0, dtype),
)
_HELPERS = _Module(
    "triton_helpers",
    any=torch.any,
    div_floor_integer=lambda dividend, divisor: dividend // divisor,
    max2=torch.amax,
    maximum=_MATH["maximum"],
    min2=torch.amin,
    minimum=_MATH["minimum"],
    online_softmax_combine=_online_softmax_combine,
    online_softmax_reduce=_online_softmax_reduce,
    prod=torch.prod,
    promote_to_tensor=torch.atleast_1d,
    remainder_integer=lambda dividend, divisor: dividend % divisor,
    select_one=lambda block, mask, dim, keep_dims: (block * mask).sum(dim, keepdim=keep_dims),
    sort_with_index=_sort_with_index,
    welford=_welford,
    welford_reduce=_welford_reduce,
)
MODULES = {
    "tl": _LANGUAGE,
    "tl_math": _Module("tl_math", **_MATH),
    "libdevice": _Module("libdevice", **_MATH),
    "triton": _Module("triton", language=_LANGUAGE),
    "triton_helpers": _HELPERS,
}

# By the names of their nodes in Python's syntax tree.
OPERATORS = {"FloorDiv": _quotient, "Mod": _remainder}
