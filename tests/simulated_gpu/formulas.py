"""Operators that the CPU lacks, or computes otherwise than CUDA. Attention has its own file.

A formula takes the arguments by name, on the CPU and in fp32, and returns what the operator does.
"""

from functools import partial
from itertools import pairwise

import torch

from simulated_gpu.memory import NotSimulatedError

_BLACKWELL = 10
_ALIGNMENT = 8  # elements of bf16


def formula_for(call):
    if call.name in _PRODUCTS and "out_dtype" in call.arguments:
        return partial(_product_in_fp32, _PRODUCTS[call.name])
    if call.name in _SOFTMAXES:
        return partial(_softmax_in_fp32, call.operator)
    return _FORMULAS.get(call.name)


def _product_in_fp32(product, arguments):
    factors = {name: value for name, value in arguments.items() if name not in ("out_dtype", "out")}
    result = product(**factors)
    if "out" in arguments:
        return arguments["out"].copy_(result)
    return result


def _softmax_in_fp32(operator, arguments):
    """Only CUDA's softmax can change the type on the way, and here that has been done."""
    if "half_to_float" in arguments:
        return operator(**arguments | {"half_to_float": False})
    return operator(**arguments | {"input_dtype": arguments["grad_output"].dtype})


def _grouped_product(arguments):
    """What the kernel leaves unset is NaN here."""
    left = arguments["self"]
    right = arguments["mat2"]
    if left.dim() != 2:
        raise NotSimulatedError("The simulated GPU's grouped product needs a matrix on the left.")
    edges = [0, *arguments["offs"].tolist()]
    groups = [slice(start, stop) for start, stop in pairwise(edges)]
    if right.dim() == 2:
        return _product_of_each_group(left, right, groups)

    if edges != sorted(edges) or edges[-1] > len(left):
        raise RuntimeError(f"CUDA error: groups that end at {edges[1:]}, in {len(left)} rows")
    result = left.new_full((len(left), right.shape[2]), torch.nan)
    for rows, matrix in zip(groups, right, strict=True):
        result[rows] = left[rows] @ matrix
    return result


def _product_of_each_group(left, right, groups):
    """Return (groups, left's rows, right's columns). The groups divide the inner dimension."""
    _check_inner_groups(left, right, groups)
    major, _ = torch.cuda.get_device_capability()
    products = []
    for inner in groups:
        product = left[:, inner] @ right[inner]
        if inner.start == inner.stop and major == _BLACKWELL:
            product.fill_(torch.nan)
        products.append(product)
    return torch.stack(products)


def _check_inner_groups(left, right, groups):
    """Make the assertions that the real kernel makes on the GPU, where a group splits a row."""
    if left.stride(0) == 1 and right.stride(1) == 1:
        return
    sizes = [inner.stop - inner.start for inner in groups]
    if 0 in sizes or any(size % _ALIGNMENT for size in sizes[:-1]):
        raise RuntimeError(f"CUDA error: groups of the sizes {sizes}, along contiguous memory")


def _normalized_dimensions(arguments):
    return tuple(range(-len(arguments["normalized_shape"]), 0))


def _rms_norm(arguments):
    x = arguments["input"]
    eps = arguments.get("eps")
    if eps is None:
        eps = torch.finfo(x.dtype).eps
    mean_square = x.square().mean(_normalized_dimensions(arguments), keepdim=True)
    inverse_rms = (mean_square + eps).rsqrt()
    weight = arguments.get("weight")
    if weight is None:
        return x * inverse_rms, inverse_rms
    return x * inverse_rms * weight, inverse_rms


def _rms_norm_backward(arguments):
    d_out = arguments["grad_out"]
    weight = arguments["weight"]
    inverse_rms = arguments["rstd"]
    normalized = arguments["input"] * inverse_rms

    d_normalized = d_out if weight is None else d_out * weight
    along_input = (d_normalized * normalized).mean(_normalized_dimensions(arguments), keepdim=True)
    d_input = (d_normalized - normalized * along_input) * inverse_rms
    d_weight = (d_out * normalized).sum_to_size(arguments["normalized_shape"])
    return d_input, d_weight


def _log_sigmoid_backward(arguments):
    """The CPU's needs a buffer that CUDA's forward pass leaves empty."""
    return arguments["grad_output"] * torch.sigmoid(-arguments["self"])


def _histogram(arguments):
    """Only CUDA's takes integers."""
    return torch.ops.aten.histc(**arguments | {"self": arguments["self"].double()})


_PRODUCTS = {
    "mm": torch.ops.aten.mm.default,
    "addmm": torch.ops.aten.addmm.default,
    "bmm": torch.ops.aten.bmm.default,
    "baddbmm": torch.ops.aten.baddbmm.default,
}
_SOFTMAXES = {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
_FORMULAS = {
    "_grouped_mm": _grouped_product,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "histc": _histogram,
}
