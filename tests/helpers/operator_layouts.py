"""Whether our operators' results lie in memory as their fakes tell the compiler."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _layout(tensor):
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return tensor.shape, tensor.dtype, strides if tensor.numel() else None


def _without_data(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.agrees = {}  # by the operator's name

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.namespace != "loomtrain":
            return result
        fake_args, fake_kwargs = tree_map_only(torch.Tensor, _without_data, (args, kwargs or {}))
        fakes = tree_leaves(operator(*fake_args, **fake_kwargs))
        name = operator.name().removeprefix("loomtrain::")
        for real, fake in zip(tree_leaves(result), fakes, strict=True):
            is_alike = real is None or (_layout(real) == _layout(fake) and not real._is_view())
            self.agrees[name] = self.agrees.get(name, True) and is_alike
        return result


def agreement_with_fakes(run):
    """Take a step. Return for each operator that ran whether all its results were as promised."""
    with _Comparing() as comparing:
        run.train_step.forward_backward(run.training_batch(0), 0)
    return comparing.agrees
