"""Tensors made without torch's dispatcher, which takes as long again as the work itself.

The code that torch.compile generates makes its tensors in these ways. They are private to torch,
so each falls back on its public twin.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Size = tuple[int, ...]
Empty = Callable[[Size, Size, torch.dtype], Tensor]
"""Allocates a tensor of a size, strides and dtype."""

_PRIVATE = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

alias: Callable[[Tensor, Size, Size, int], Tensor] = getattr(
    _PRIVATE, "_reinterpret_tensor", torch.as_strided
)
"""A tensor of a size, strides and offset in the memory of another, which begins at offset 0."""


def empty_on(device: torch.device) -> Empty:
    return lambda size, strides, dtype: torch.empty_strided(
        size, strides, dtype=dtype, device=device
    )


def empty_on_current(device: torch.device) -> Empty:
    """Like `empty_on`, for use only while `device` is the current one of its type."""
    return getattr(_PRIVATE, f"_empty_strided_{device.type}", empty_on(device))
