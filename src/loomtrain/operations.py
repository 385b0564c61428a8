"""What a model leaves to its device."""

from collections.abc import Callable

from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]  # query, key, value as (tokens, heads, size); dropout
Drop = Callable[[Tensor, float], Tensor]  # dropout at a rate
