"""The public calls, their checks and their gradients. docs/extensions.md is their manual."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn.functional import pad

from hybrid_ep.errors import ConfigError, InputError
from hybrid_ep.extension.permutation.kernels import KernelDevice, KernelSteps
from hybrid_ep.extension.permutation.order import Order, SortRequest
from hybrid_ep.extension.permutation.torch_ops import TorchSteps
from hybrid_ep.jit import find_compiler
from hybrid_ep.plan.limits import MAX_INDEX, within_limit
from hybrid_ep.runtime.tensors import as_plain, first_order, require_eager
from hybrid_ep.runtime.torch_compat import outside_graph

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_IDS = (torch.int64, torch.int32, torch.int16)


class Permutation:
    """A permute's routing, for any number of calls of `unpermute`."""

    def __init__(self, steps: TorchSteps, order: Order) -> None:
        self._steps = steps
        self._order = order

    @property
    def rows_needed(self) -> Tensor:
        """The rows that all tokens need, padding included: a 0-d int32 on the device."""
        return self._order.rows_needed

    def check(self) -> None:
        """Waits for the current stream, and raises a fault that a permute on this device found."""
        self._steps.raise_fault(wait=True)


@dataclass(slots=True, eq=False)
class Permuted:
    """Rows grouped by expert. The fields mean what they do after a grouped dispatch."""

    x: Tensor
    scales: Tensor | None
    counts: Tensor
    host_counts: list[int] | None
    offsets: Tensor
    weights: Tensor | None
    handle: Permutation


def permute(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
    *,
    num_experts: int,
    align: int = 1,
    max_rows: int | None = None,
    overflow: str = "raise",
    scales: Tensor | None = None,
) -> Permuted:
    """Gives each token a row for each of its experts, ordered by expert, token and slot.

    Args:
        x: `[T, H]`, of any dtype.
        topk_ids: `[T, K]` local ids. -1 means no expert.
        topk_weights: `[T, K]`. They come out as one for each row.
        num_experts: The local experts.
        align: Pads each expert's rows with zeros to a multiple of this.
        max_rows: Fixes the output's rows, so that the host does not wait.
        overflow: "raise" or "drop", for rows past `max_rows`.
        scales: `[T, any]`, which follow their rows and take no gradient.
    """
    options = (num_experts, align, max_rows, overflow)
    return outside_graph(_permute, x, topk_ids, topk_weights, scales, options)


def unpermute(
    y: Tensor,
    handle: Permutation,
    *,
    weights: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """Returns `[T, H]`: the sum of each token's rows in `y`, or zeros if it has none.

    Args:
        y: As many rows as the permute gave, of any width and dtype.
        handle: The permute's.
        weights: One for each row of `y`.
        topk_weights: In place of `weights`, `[T, K]`.
    """
    return outside_graph(_unpermute, y, handle, weights, topk_weights)


@functools.cache
def steps_on(device: torch.device) -> TorchSteps:
    if device.type != "cuda" or torch.version.hip:
        return TorchSteps()
    try:
        find_compiler(["sm_{}{}".format(*torch.cuda.get_device_capability(device))])
    except ConfigError as error:
        warnings.warn(
            f"permute runs as torch operations, which wait on the host, because {error}",
            stacklevel=4,
        )
        return TorchSteps()
    return KernelSteps(KernelDevice(device))


def _permute(x: Any, ids: Any, weights: Any, scales: Any, options: tuple[Any, ...]) -> Permuted:
    require_eager()
    x = _check("x", x, (None, None))
    ids = _check("topk_ids", ids, (len(x), None), x.device, _IDS)
    if weights is not None:
        weights = _check("topk_weights", weights, ids.shape, x.device, _FLOATS)
    if scales is not None:
        scales = _check("scales", scales, (len(x), None), x.device)
    request = _request(ids.numel(), *options)
    steps = steps_on(x.device)
    steps.raise_fault(wait=False)
    order = steps.sort(ids.long().contiguous(), request)
    trains = torch.is_grad_enabled()
    return Permuted(
        _Spread.apply(x, steps, order, trains),
        None if scales is None else steps.spread(scales.detach(), order, trains),
        order.counts,
        order.host_counts,
        order.offsets,
        None if weights is None else _by_row(_widened(weights, x), order),
        Permutation(steps, order),
    )


def _unpermute(y: Any, handle: Any, weights: Any, topk_weights: Any) -> Tensor:
    if not isinstance(handle, Permutation):
        raise InputError(f"handle must be a permute's .handle, not a {type(handle).__name__}")
    steps, order = handle._steps, handle._order
    device = order.row_of.device
    require_eager()
    y = _check("y", y, (len(order.entry_of), None), device)
    if topk_weights is not None:
        if weights is not None:
            raise InputError("give weights or topk_weights, not both")
        topk_weights = _check("topk_weights", topk_weights, order.row_of.shape, device, _FLOATS)
        weights = _by_row(topk_weights, order)
    if weights is not None:
        weights = _check("weights", weights, (len(y),), device, _FLOATS)
        if not y.is_floating_point():
            raise InputError(f"y has dtype {y.dtype}: convert it to a float to weight it")
        weights = _widened(weights, y).contiguous()
    steps.raise_fault(wait=False)
    return _Sum.apply(y, weights, steps, order)


class _Spread(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, steps: TorchSteps, order: Order, trains: bool) -> Tensor:
        ctx.steps, ctx.order = steps, order
        return steps.spread(x, order, trains)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        add_up = functools.partial(ctx.steps.sum, weights=None, order=ctx.order)
        return first_order(add_up, _plain("a gradient", grad)), None, None, None


class _Sum(Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, steps: TorchSteps, order: Order
    ) -> Tensor:
        ctx.steps, ctx.order = steps, order
        ctx.save_for_backward(y if weights is not None and weights.requires_grad else None, weights)
        return steps.sum(y, weights, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        spread = functools.partial(ctx.steps.sum_gradient, order=ctx.order)
        saved = [t if t is None else _plain("a saved tensor", t) for t in ctx.saved_tensors]
        return *first_order(spread, _plain("a gradient", grad), *saved), None, None


def _plain(name: str, tensor: Tensor) -> Tensor:
    """Other devices run torch's operations, and their tensors need have no address."""
    return as_plain(name, tensor) if tensor.is_cuda or tensor.is_cpu or tensor.is_meta else tensor


def _by_row(values: Tensor, order: Order) -> Tensor:
    """`[T, K]` as `[rows]`. Rows with no entry pick the zero after the last one."""
    return pad(values.flatten(), (0, 1)).gather(0, order.entry_of)


def _widened(weights: Tensor, rows: Tensor) -> Tensor:
    return weights.double() if rows.dtype is torch.float64 else weights.float()


def _request(entries: int, experts: Any, align: Any, max_rows: Any, overflow: Any) -> SortRequest:
    experts = within_limit("num_experts", experts, InputError)
    align = within_limit("align", align, InputError)
    if max_rows is not None:
        max_rows = within_limit("max_rows", max_rows, InputError)
    if overflow not in ("raise", "drop"):
        raise InputError(f'overflow={overflow!r} must be "raise" or "drop"')
    if entries + experts * (align - 1) > MAX_INDEX:
        raise InputError(f"{entries} ids could need 2**31 rows or more: split the batch")
    return SortRequest(experts, align, max_rows, overflow == "drop")


def _check(
    name: str,
    value: Any,
    shape: tuple[int | None, ...],
    device: torch.device | None = None,
    dtypes: tuple[torch.dtype, ...] = (),
) -> Tensor:
    """Gives `value`, made plain. None in `shape` is any size, but zero only in the first place."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}: move it to {device}")
    value = _plain(name, value)
    fits = value.dim() == len(shape) and 0 not in value.shape[1:]
    if not fits or any(want not in (None, n) for want, n in zip(shape, value.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError(
            f"{name} has shape {list(value.shape)}, but must be [{wanted}], with no empty rows"
        )
    if dtypes and value.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise InputError(f"{name} has dtype {value.dtype}: convert it to {wanted}")
    if value.itemsize == 1 and value.requires_grad and torch.is_grad_enabled():
        raise InputError(f"{name} is FP8, and autograd would round its gradient to FP8: detach it")
    return value
