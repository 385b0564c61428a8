"""Our functions as torch operators, which a compiled graph calls without looking inside.

`torch.library.custom_op` would do, but its Python takes a twentieth of a small model's step.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

# What each operator without a gradient calls.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}


def operator(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Iterable[str] = (),
    schema: str | None = None,
) -> Callable[..., Any]:
    """Register a function as an operator that has no gradient.

    A compiled graph takes on trust that the results are no views, and that they have the shapes and
    strides of the empty ones that `fake` returns.

    `mutates` names the arguments that change. Where a result is an optional tensor, torch cannot
    infer the `schema`, so give the whole of it instead.
    """
    schema = schema or torch.library.infer_schema(function, mutates_args=mutates)
    registered = _register(name, schema, function, "CompositeExplicitAutograd")
    torch.library.register_fake(registered, fake)
    FUNCTIONS[registered] = function
    return registered


def differentiable(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Register a function that applies an autograd function.

    A graph then holds only the operators that the autograd function calls.
    """
    schema = torch.library.infer_schema(function, mutates_args=())
    return _register(name, schema, function, "CompositeImplicitAutograd")


def _register(name: str, schema: str, function: Callable[..., Any], dispatch_key: str) -> Any:
    qualified_name = f"loomtrain::{name}"
    torch.library.define(qualified_name, schema)
    torch.library.impl(qualified_name, dispatch_key, function)
    return getattr(torch.ops.loomtrain, name).default
