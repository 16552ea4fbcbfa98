"""The calls as custom operators, which is how `torch.compile` sees them.

Each runs the eager call, checks and all. An executor is named by a string. A route travels through
the graph as a ticket: a small CPU tensor whose storage holds it, so that it lives just as long.
The ticket is also the anchor that leads a combine's backward on to its dispatch's. An output that
a call lacks is an empty tensor.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from hybrid_ep._errors import InputError
from hybrid_ep.backend import Context
from hybrid_ep.executor._buffers import lease_of
from hybrid_ep.executor._calls import Calls
from hybrid_ep.executor._gradients import combine_backward, dispatch_backward, values_backward
from hybrid_ep.executor._options import CombineArgs, DispatchArgs
from hybrid_ep.executor._results import Handle
from hybrid_ep.executor._route import Route
from hybrid_ep.plan import Placement

_TAG = "_hybrid_ep_route"
_EXECUTORS: "weakref.WeakValueDictionary[str, Calls]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def enrol(calls: Calls, context: Context, placement: Placement) -> str:
    """Names an executor. The name covers what shapes depend on, as compiled graphs are cached."""
    experts = len(placement.experts[context.peers.rank])
    place = f"rank {context.peers.rank} of {placement.ranks}, {experts} experts"
    name = f"{next(_NUMBERS)}: {context.plan.shape}, {place}"
    _EXECUTORS[name] = calls
    return name


def route_of(ticket: Tensor) -> Route:
    route = getattr(ticket.untyped_storage(), _TAG, None)
    if route is None:
        raise InputError(
            "the handle of a compiled dispatch was copied, and has lost its routing: "
            "leave CPU tensors out of any offloading of saved tensors"
        )
    return route


@custom_op("hybrid_ep::dispatch", mutates_args=())
def dispatch(
    executor: str,
    x: Tensor,
    topk_weights: Tensor | None,
    grad_proxy: Tensor | None,
    topk_ids: Tensor | None,
    routing_map: Tensor | None,
    scales: Tensor | None,
    ticket: Tensor | None,
    layout: str | None,
    align: int | None,
    max_rows: int | None,
    overflow: str | None,
    low_latency: bool | None,
    placement: Sequence[int] | None,
    quantize: str | None,
    scale_layout: str,
    packed: bool,
    round_scale: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives x, grad_proxy, weights, ticket, scales, counts, offsets, topk_ids and rows_needed."""
    handle = None if ticket is None else Handle(route_of(ticket))
    routed = (topk_ids, topk_weights, routing_map, handle)
    form = (layout, align, max_rows, overflow, low_latency, placement)
    fp8 = (scales, quantize, scale_layout, "ue8m0" if packed else torch.float32, round_scale)
    with torch.no_grad():
        got = _EXECUTORS[executor].dispatch(
            DispatchArgs(x, *routed, *form, *fp8, grad_proxy), False
        )
    issued = torch.zeros(1, dtype=torch.float32, device="cpu")
    setattr(issued.untyped_storage(), _TAG, got.handle._route)
    proxy = None if got.grad_proxy is None else got.grad_proxy.new_zeros(()).expand(got.x.shape)
    small = (got.weights, got.scales, got.counts, got.offsets, got.topk_ids, got.handle.rows_needed)
    weights, *rest = (x.new_empty(0) if tensor is None else _own(tensor) for tensor in small)
    return got.x, _or_empty(proxy, x), weights, issued, *rest  # type: ignore[return-value]


@dispatch.register_fake
def _dispatch_shapes(executor: str, x: Tensor, weights: Tensor | None, *rest: Any) -> Any:
    *_, scales, _, layout, align, max_rows, overflow, low_latency, placement = rest[:-4]
    quantize, scale_layout, packed, _ = rest[-4:]
    calls = _EXECUTORS[executor]
    shape, dtype = calls.context.plan.shape, calls.context.dtype
    # `max_rows` stays out of the form, so that it may be symbolic.
    align = None if align is None else int(align)
    options = (layout, align, None, overflow, low_latency, placement)
    form = calls.options.form(DispatchArgs(x, None, None, None, None, *options))
    layout = form.spec.layout
    rows = form.spec.max_rows if max_rows is None else max_rows
    lead = (form.experts, rows) if layout == "batched" else (rows,)
    slots = (*lead, shape.top_k) if layout == "plain" else lead

    def new(present: bool, size: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        return x.new_empty(size, dtype=dtype) if present else x.new_empty(0)

    fp8 = quantize is not None or scales is not None
    groups = shape.scale_groups if scales is None else scales.shape[1]
    words = scales is not None and scales.dtype is torch.int32
    groups = (groups + 3) // 4 if packed and not words else groups
    out_scales = new(fp8, (*lead, groups), torch.int32 if packed or words else torch.float32)
    if fp8 and scale_layout == "column_major":
        step = (lead[-1] + 3) // 4 * 4  # type: ignore[operator]
        out_scales = out_scales.new_empty_strided(
            out_scales.shape, (groups * step, 1, step)[-out_scales.dim() :]
        )
    size = (*lead, shape.hidden)
    return (
        new(True, size, torch.float8_e4m3fn if fp8 else dtype),
        x.new_empty((), dtype=dtype).expand(size) if fp8 else x.new_empty(0),  # type: ignore[arg-type]
        new(weights is not None, slots, torch.float32),
        torch.empty(1, dtype=torch.float32, device="cpu"),
        out_scales,
        new(True, (form.experts,), torch.int32),
        new(layout == "grouped", (form.experts + 1,), torch.int32),
        new(layout == "plain", slots, torch.int64),
        new(True, (), torch.int32),
    )


@custom_op("hybrid_ep::dispatch_backward", mutates_args=())
def _dispatch_backward(
    executor: str,
    ticket: Tensor,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
    tokens: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    route = route_of(ticket)
    rows, values = dispatch_backward(_EXECUTORS[executor].turns, route, grad_rows, grad_weights)
    values = None if values is None else _own(route.slots.unpack(values))
    return _or_empty(rows, ticket), _or_empty(values, ticket)


@_dispatch_backward.register_fake
def _dispatch_backward_shapes(_: str, ticket: Tensor, rows: Any, weights: Any, *size: int) -> Any:
    return (
        ticket.new_empty(0) if rows is None else rows.new_empty(size[0], rows.shape[-1]),
        ticket.new_empty(0) if weights is None else weights.new_empty(size),
    )


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.executor, x, weights, proxy, _, _, scales = inputs[:7]
    ctx.precast = scales is not None
    ctx.fp8 = output[0].dtype is torch.float8_e4m3fn
    source = proxy if ctx.precast else x
    if ctx.precast and proxy is None and x.requires_grad:
        raise InputError("x is FP8 and requires grad: give grad_proxy=, or detach x")
    ctx.wants_rows = source is not None and source.requires_grad
    ctx.wants_weights = weights is not None and weights.requires_grad
    ctx.size = (x.shape[0], weights.shape[1] if ctx.wants_weights else 0)
    ctx.inputs = len(inputs)
    wanted = (ctx.wants_rows and not ctx.fp8, ctx.wants_rows and ctx.fp8, ctx.wants_weights, True)
    pairs = itertools.zip_longest(output, wanted)
    ctx.mark_non_differentiable(*(tensor for tensor, wants in pairs if not wants))
    ctx.save_for_backward(output[3])


def _dispatch_grads(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    result: list[Tensor | None] = [None] * ctx.inputs
    if ctx.wants_rows or ctx.wants_weights:
        rows, weights = _dispatch_backward(
            ctx.executor,
            *ctx.saved_tensors,
            grads[1 if ctx.fp8 else 0] if ctx.wants_rows else None,
            grads[2] if ctx.wants_weights else None,
            *ctx.size,
        )
        result[3 if ctx.precast else 1] = rows if ctx.wants_rows else None
        result[2] = weights if ctx.wants_weights else None
    return tuple(result)


dispatch.register_autograd(_dispatch_grads, setup_context=_remember_dispatch)


@custom_op("hybrid_ep::combine", mutates_args=())
def combine(
    executor: str,
    ticket: Tensor,
    y: Tensor,
    weights: Tensor | None,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    tokens: int,
) -> Tensor:
    args = CombineArgs(y, Handle(route_of(ticket)), weights, topk_weights, bias)
    with torch.no_grad():
        return _EXECUTORS[executor].combine(args, False)


@combine.register_fake
def _combine_shape(_: str, ticket: Tensor, y: Tensor, *rest: Any) -> Tensor:
    return y.new_empty(rest[-1], y.shape[-1])


@custom_op("hybrid_ep::combine_backward", mutates_args=())
def _combine_backward(
    executor: str,
    ticket: Tensor,
    grad_out: Tensor,
    y: Tensor | None,
    given: Tensor | None,
    by_slot: bool,
    lead: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """`given` are the weights, which are the sender's own if `by_slot`."""
    calls, route = _EXECUTORS[executor], route_of(ticket)
    if y is not None and lease_of(y) is not None:
        calls.turns.refuse(route.form.spec.low_latency, False)
        raise InputError("compiled code cannot keep a combine_buffer for its weights' gradient")
    weights = None if given is None else given.float()
    if by_slot and given is not None:
        weights = calls.send_weights(route, route.slots.pack(given.detach()))
    grad_y, grad_weights = combine_backward(calls.turns, route, grad_out, y, weights)
    if by_slot and grad_weights is not None:
        values = dispatch_backward(calls.turns, route, None, grad_weights)[1]
        grad_weights = None if values is None else route.slots.unpack(values)
    return grad_y, _or_empty(grad_weights, grad_out)


@_combine_backward.register_fake
def _combine_backward_shapes(_: str, ticket: Tensor, grad: Tensor, y: Any, *rest: Any) -> Any:
    given, _, lead = rest
    weights = grad.new_empty(0) if y is None else grad.new_empty(given.shape, dtype=torch.float32)
    return grad.new_empty(*lead, grad.shape[-1]), weights


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.executor, ticket, y, weights, topk_weights = inputs[:5]
    ctx.by_slot, ctx.lead = topk_weights is not None, list(y.shape[:-1])
    given = topk_weights if ctx.by_slot else weights
    ctx.save_for_backward(ticket, y if given is not None and given.requires_grad else None, given)


def _combine_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    ticket, y, given = ctx.saved_tensors
    grad_y, weights = _combine_backward(ctx.executor, ticket, grad, y, given, ctx.by_slot, ctx.lead)
    pair = (None, None) if y is None else (None, weights) if ctx.by_slot else (weights, None)
    return None, None, grad_y, *pair, grad if ctx.needs_input_grad[5] else None, None


combine.register_autograd(_combine_grads, setup_context=_remember_combine)


@custom_op("hybrid_ep::combine_weights", mutates_args=())
def combine_weights(executor: str, ticket: Tensor, w: Tensor, tokens: int, width: int) -> Tensor:
    with torch.no_grad():
        return _EXECUTORS[executor].combine_weights(w, Handle(route_of(ticket)))


@combine_weights.register_fake
def _combine_weights_shape(_: str, ticket: Tensor, w: Tensor, *size: int) -> Tensor:
    return w.new_empty(size, dtype=torch.float32)


@custom_op("hybrid_ep::combine_weights_backward", mutates_args=())
def _values_backward(executor: str, ticket: Tensor, grad: Tensor, size: Sequence[int]) -> Tensor:
    route = route_of(ticket)
    return values_backward(_EXECUTORS[executor].turns, route, route.slots.pack(grad))


@_values_backward.register_fake
def _values_backward_shape(_: str, ticket: Tensor, grad: Tensor, size: Sequence[int]) -> Tensor:
    return grad.new_empty(size)


def _remember_values(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.executor, ctx.size = inputs[0], list(inputs[2].shape)
    ctx.save_for_backward(inputs[1])


def _values_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return (
        None,
        None,
        _values_backward(ctx.executor, *ctx.saved_tensors, grad, ctx.size),
        None,
        None,
    )


combine_weights.register_autograd(_values_grads, setup_context=_remember_values)


def _own(tensor: Tensor) -> Tensor:
    """A copy with the same strides. Compiled code may overwrite what an operator returns."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
