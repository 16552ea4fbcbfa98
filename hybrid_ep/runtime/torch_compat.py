"""Every use of torch's private names. The public ways take as long again as a call's own work.

Most are the ways of the code that torch.compile generates. Those fall back on public calls.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

T = TypeVar("T")
Args = TypeVarTuple("Args")
Size = tuple[int, ...]
Empty = Callable[[Size, Size, torch.dtype], Tensor]
"""Allocates a tensor of a size, strides and dtype."""
Guard = Callable[..., bool]
"""Says whether its arguments are tensors like some earlier ones."""

_PRIVATE = getattr(getattr(torch._C, "_dynamo", None), "guards", None)

alias: Callable[[Tensor, Size, Size, int], Tensor] = getattr(
    _PRIVATE, "_reinterpret_tensor", torch.as_strided
)
"""A tensor of a size, strides and offset in the memory of another, which begins at offset 0."""

# A build of torch without CUDA lacks these two, and never calls them.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)
"""The handle of a GPU's current stream."""
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", int)

set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
backward_keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
saved_tensor_hooks: Callable[[bool], object] = torch._C._autograd._top_saved_tensors_default_hooks
"""The innermost pair, or None. The flag asks for them even while compiling."""
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""How many are active. Unlike other tracers, they may leave a `Guard` unmoved."""

_MODES = torch._C._TorchDispatchModeKey
_TRACING_MODES = {_MODES.PROXY: "make_fx or torch.export", _MODES.FAKE: "FakeTensorMode"}


def active_tracer() -> str | None:
    """The name of whatever is recording or rewriting torch's operators, if anything is."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._is_tracing():  # type: ignore[attr-defined]
        return "torch.jit.trace"
    if dispatch_modes():
        for key, name in _TRACING_MODES.items():
            if torch._C._get_dispatch_mode(key) is not None:
                return name
    return None


def has_tangent(tensor: Tensor) -> bool:
    """Even within an operator that a dispatch mode runs, where `unpack_dual` alone would fail."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def untraced() -> Iterator[None]:
    """Operators make real tensors in it, whatever `active_tracer` says outside."""
    with torch._C._DisableFuncTorch(), _disable_current_modes():
        yield


def outside_graph(function: Callable[[*Args], T], *args: *Args) -> T:
    """Calls `function` eagerly, even from compiled code."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(function)(*args)
    return function(*args)


def empty_on(device: torch.device) -> Empty:
    def empty(size: Size, strides: Size, dtype: torch.dtype) -> Tensor:
        if dtype is torch.float4_e2m1fn_x2:  # The deterministic mode cannot fill it.
            return empty(size, strides, torch.uint8).view(dtype)
        return torch.empty_strided(size, strides, dtype=dtype, device=device)

    return empty


def empty_on_current(device: torch.device) -> Empty:
    """Like `empty_on`, for use only while `device` is the current one of its type."""
    return getattr(_PRIVATE, f"_empty_strided_{device.type}", empty_on(device))


def guard_of(*tensors: Tensor) -> Guard:
    """It passes contiguous tensors that differ from these in memory and length alone.

    It holds none of them. They must be contiguous too. It overlooks tangents and freed storage, and
    a nested tensor makes it abort the process.
    """
    if (guards := getattr(_PRIVATE, "TensorGuards", None)) is not None:
        sizes = [[None, *tensor.shape[1:]] for tensor in tensors]
        # Not the tensors' own, which may be anything along a dimension of 0 or 1.
        strides = [[math.prod(t.shape[dim + 1 :]) for dim in range(t.dim())] for t in tensors]
        check: Guard = guards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
        return check
    kinds = list(map(_kind_of, tensors))
    return lambda *others: list(map(_kind_of, others)) == kinds


def _kind_of(value: object) -> object:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return None
    form = value.dim(), value.shape[1:], value.stride(), value.is_contiguous()
    keys = torch._C._dispatch_keys(value)
    return type(value), value.dtype, value.device, form, value.requires_grad, keys, active_tracer()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the slow search of its arguments for functorch's wrappers."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply
