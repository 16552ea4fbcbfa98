"""The calls as `torch.compile` sees them: custom operators that run the eager calls.

Calls whose shapes it cannot know break the graph. A graph holds only plain values, so an executor
is named by a string, and a routing travels as a handle tensor: a small CPU tensor whose storage
holds it, so that it lives just as long. That tensor is also the anchor that leads a combine's
backward on to its dispatch's. An output that a call lacks is an empty tensor.

Inductor's own CUDA graphs must leave the operators out. They own all memory that is allocated in
them and is no output, as a routing's is, and a replay would make no new routing on the host.
"""

import itertools
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import disable
from torch.library import custom_op

from hybrid_ep.backend import Context
from hybrid_ep.backend.outputs import OutputSpec, TensorSpec
from hybrid_ep.backend.scales import ROW_DTYPES
from hybrid_ep.errors import InputError
from hybrid_ep.executor.autograd import (
    combine_backward,
    dispatch_backward,
    values_backward,
)
from hybrid_ep.executor.buffers import lease_of
from hybrid_ep.executor.calls import Calls
from hybrid_ep.executor.handle import Dispatched, Handle, RouteRecord
from hybrid_ep.executor.validate import DispatchArgs, fp8_of
from hybrid_ep.plan import Placement
from hybrid_ep.runtime.torch_compat import outside_graph

_TAG = "_hybrid_ep_route"
_EXECUTORS: "weakref.WeakValueDictionary[str, Calls]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_operator = partial(custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


def register(calls: Calls, context: Context, placement: Placement) -> str:
    """Names an executor. The name covers what shapes depend on, as compiled graphs are cached."""
    experts = len(placement.experts[context.peers.rank])
    where = f"rank {context.peers.rank} of {placement.ranks}, {experts} experts"
    name = f"{next(_NUMBERS)}: {context.plan.shape}, {where}"
    _EXECUTORS[name] = calls
    return name


class TracedHandle(Handle):
    """The handle of a compiled dispatch, with what it takes to work out later calls' shapes."""

    def __init__(
        self, handle_tensor: Tensor, needed: Tensor, options: tuple[Any, ...], size: tuple[int, int]
    ) -> None:
        self._tensor = handle_tensor
        self._needed = needed
        self._options = options
        self._size = size

    @property
    def rows_needed(self) -> Tensor:
        return self._needed

    @property
    def _route(self) -> RouteRecord:  # type: ignore[override]
        return _route_of(self._tensor)

    @property
    def _anchor(self) -> Tensor | None:  # type: ignore[override]
        return self._tensor if self._tensor.requires_grad else None


def dispatch(calls: Calls, name: str, args: DispatchArgs) -> Dispatched:
    handle, handle_tensor = args.handle, None
    options = (
        args.layout,
        args.align,
        args.max_rows,
        args.overflow,
        args.low_latency,
        args.placement,
    )
    if isinstance(args.placement, Tensor):
        return disable(calls.dispatch)(False, args)
    if isinstance(handle, TracedHandle):
        handle_tensor, size = handle._tensor, handle._size
        pairs = zip(options, handle._options, strict=True)
        options = tuple(kept if given is None else given for given, kept in pairs)  # type: ignore[assignment]
    else:
        choices = args.routing_map if args.topk_ids is None else args.topk_ids
        waits = args.max_rows is None and not args.low_latency
        if handle is not None or choices is None or waits:
            return disable(calls.dispatch)(False, args)
        size = (args.x.shape[0], choices.shape[-1])
    if args.scale_dtype not in (torch.float32, "ue8m0"):
        raise InputError(f"scale_dtype={args.scale_dtype!r} must be torch.float32 or 'ue8m0'")
    scale = args.global_scale
    if scale is not None and not isinstance(scale, Tensor):
        scale = torch.full((), scale, dtype=torch.float32, device=args.x.device)
    x, proxy, weights, handle_tensor, scales, counts, offsets, topk_ids, needed = _dispatch_op(
        name,
        *(args.x, args.topk_weights, args.grad_proxy, args.topk_ids, args.routing_map, args.scales),
        handle_tensor,
        *options,
        *(args.quantize, args.scale_layout, args.scale_dtype == "ue8m0", args.round_scale),
        scale,
        torch.is_grad_enabled(),
    )
    fp8 = args.quantize is not None or args.scales is not None
    return Dispatched(
        x,
        scales if fp8 else None,
        counts,
        None,
        offsets if options[0] in (None, "grouped") else None,
        None if args.topk_weights is None else weights,
        topk_ids if options[0] == "plain" else None,
        proxy if fp8 else None,
        TracedHandle(handle_tensor, needed, options, size),
    )


def combine(
    calls: Calls,
    name: str,
    y: Tensor,
    handle: Handle,
    weights: Tensor | None,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    quantize: str | None = None,
) -> Tensor:
    if not isinstance(handle, TracedHandle):
        return disable(calls.combine)(False, y, handle, weights, topk_weights, bias, out, quantize)
    tensors = (y, weights, topk_weights, bias)
    result = _combine_op(name, handle._tensor, *tensors, quantize, handle._size[0])
    return result if out is None else out.copy_(result)


def combine_weights(calls: Calls, name: str, w: Tensor, handle: Handle) -> Tensor:
    if not isinstance(handle, TracedHandle):
        return outside_graph(calls.combine_weights, w, handle)
    return _values_op(name, handle._tensor, w, *handle._size)


@_operator("hybrid_ep::dispatch")
def _dispatch_op(
    executor: str,
    x: Tensor,
    topk_weights: Tensor | None,
    grad_proxy: Tensor | None,
    topk_ids: Tensor | None,
    routing_map: Tensor | None,
    scales: Tensor | None,
    handle_tensor: Tensor | None,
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
    global_scale: Tensor | None,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Gives x, grad_proxy, weights, handle, scales, counts, offsets, topk_ids and rows_needed."""
    handle = None if handle_tensor is None else Handle(_route_of(handle_tensor))
    args = DispatchArgs(
        x,
        topk_ids,
        topk_weights,
        routing_map,
        handle,
        layout=layout,
        align=align,
        max_rows=max_rows,
        overflow=overflow,
        low_latency=low_latency,
        placement=placement,
        scales=scales,
        quantize=quantize,
        scale_layout=scale_layout,
        scale_dtype="ue8m0" if packed else torch.float32,
        round_scale=round_scale,
        grad_proxy=grad_proxy,
        global_scale=global_scale,
    )
    with torch.no_grad():
        got = _EXECUTORS[executor].dispatch(False, args, trains)
    new_handle = _tensor_of(got.handle._route)
    if (proxy := got.grad_proxy) is not None:
        proxy = proxy.new_zeros(()).expand(proxy.shape)
    small = (got.weights, got.scales, got.counts, got.offsets, got.topk_ids, got.handle.rows_needed)
    weights, *rest = (
        x.new_empty(0) if tensor is None else _private_copy(tensor) for tensor in small
    )
    return got.x, _or_empty(proxy, x), weights, new_handle, *rest  # type: ignore[return-value]


@_dispatch_op.register_fake
def _dispatch_shapes(executor: str, x: Tensor, weights: Tensor | None, *rest: Any) -> Any:
    *_, scales, _, layout, align, max_rows, overflow, low_latency, placement = rest[:-6]
    quantize, scale_layout, packed, round_scale, global_scale, _ = rest[-6:]
    calls = _EXECUTORS[executor]
    # `max_rows` stays out of the checks, so that it may be symbolic.
    options = {"layout": layout, "overflow": overflow, "low_latency": low_latency}
    align = None if align is None else int(align)
    checked = calls.validator.layout(DispatchArgs(x, align=align, placement=placement, **options))
    layout, experts = checked.spec.layout, checked.experts
    form = DispatchArgs(x, scales=scales, quantize=quantize, scale_layout=scale_layout)
    form.scale_dtype = "ue8m0" if packed else torch.float32
    form.round_scale, form.global_scale = round_scale, global_scale
    fp8 = fp8_of(form)
    spec = OutputSpec.of(calls.context, layout, experts, x, weights, scales, fp8)
    rows: Any = checked.spec.max_rows if max_rows is None else max_rows
    outputs = spec.outputs(rows)

    def new(output: TensorSpec | None) -> Tensor:
        return (
            x.new_empty(0) if output is None else x.new_empty_strided(*output[:2], dtype=output[2])
        )

    out = new(outputs.x)
    size = (*out.shape[:-1], calls.context.plan.shape.hidden)
    return (
        out,
        x.new_empty((), dtype=calls.context.dtype).expand(size) if fp8 else new(None),
        new(outputs.weights),
        torch.empty(1, dtype=torch.float32, device="cpu"),
        new(outputs.scales),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(experts + 1, dtype=torch.int32) if layout == "grouped" else new(None),
        new(outputs.topk_ids),
        x.new_empty((), dtype=torch.int32),
    )


@_operator("hybrid_ep::dispatch_backward")
def _dispatch_backward(
    executor: str,
    handle_tensor: Tensor,
    grad_rows: Tensor | None,
    grad_weights: Tensor | None,
    tokens: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    route = _route_of(handle_tensor)
    rows, values = dispatch_backward(_EXECUTORS[executor].sequencer, route, grad_rows, grad_weights)
    values = None if values is None else _private_copy(route.slots.unpack(values))
    return _or_empty(rows, handle_tensor), _or_empty(values, handle_tensor)


@_dispatch_backward.register_fake
def _dispatch_backward_shapes(
    _: str, handle_tensor: Tensor, rows: Any, weights: Any, *size: int
) -> Any:
    return (
        handle_tensor.new_empty(0) if rows is None else rows.new_empty(size[0], rows.shape[-1]),
        handle_tensor.new_empty(0) if weights is None else weights.new_empty(size),
    )


def _remember_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.executor, x, weights, proxy, _, _, scales = inputs[:7]
    ctx.precast = scales is not None
    ctx.fp8 = output[0].dtype in ROW_DTYPES.values()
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


_dispatch_op.register_autograd(_dispatch_grads, setup_context=_remember_dispatch)


@_operator("hybrid_ep::combine")
def _combine_op(
    executor: str,
    handle_tensor: Tensor,
    y: Tensor,
    weights: Tensor | None,
    topk_weights: Tensor | None,
    bias: Tensor | None,
    quantize: str | None,
    tokens: int,
) -> Tensor:
    handle = Handle(_route_of(handle_tensor))
    with torch.no_grad():
        return _EXECUTORS[executor].combine(
            False, y, handle, weights, topk_weights, bias, None, quantize
        )


@_combine_op.register_fake
def _combine_shape(_: str, handle_tensor: Tensor, y: Tensor, *rest: Any) -> Tensor:
    return y.new_empty(rest[-1], y.shape[-1])


@_operator("hybrid_ep::combine_backward")
def _combine_backward(
    executor: str,
    handle_tensor: Tensor,
    grad_out: Tensor,
    y: Tensor | None,
    given: Tensor | None,
    by_slot: bool,
    leading_shape: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """`given` are the weights, which are the sender's own if `by_slot`."""
    calls, route = _EXECUTORS[executor], _route_of(handle_tensor)
    if y is not None and lease_of(y) is not None:
        calls.sequencer.refuse(route.layout.spec.low_latency, False)
        raise InputError("compiled code cannot keep a combine_buffer for its weights' gradient")
    weights = None if given is None else given.float()
    if by_slot and given is not None:
        weights = calls.send_weights(route, route.slots.pack(given.detach()))
    grad_y, grad_weights = combine_backward(calls.sequencer, route, grad_out, y, weights)
    if by_slot and grad_weights is not None:
        values = dispatch_backward(calls.sequencer, route, None, grad_weights)[1]
        grad_weights = None if values is None else route.slots.unpack(values)
    return grad_y, _or_empty(grad_weights, grad_out)


@_combine_backward.register_fake
def _combine_backward_shapes(
    _: str, handle_tensor: Tensor, grad: Tensor, y: Any, *rest: Any
) -> Any:
    given, _, leading_shape = rest
    weights = grad.new_empty(0) if y is None else grad.new_empty(given.shape, dtype=torch.float32)
    return grad.new_empty(*leading_shape, grad.shape[-1]), weights


def _remember_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.executor, handle_tensor, y, weights, topk_weights = inputs[:5]
    ctx.by_slot, ctx.leading_shape = topk_weights is not None, list(y.shape[:-1])
    given = topk_weights if ctx.by_slot else weights
    ctx.save_for_backward(
        handle_tensor, y if given is not None and given.requires_grad else None, given
    )


def _combine_grads(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    handle_tensor, y, given = ctx.saved_tensors
    grad_y, weights = _combine_backward(
        ctx.executor, handle_tensor, grad, y, given, ctx.by_slot, ctx.leading_shape
    )
    pair = (None, None) if y is None else (None, weights) if ctx.by_slot else (weights, None)
    return None, None, grad_y, *pair, grad if ctx.needs_input_grad[5] else None, None, None


_combine_op.register_autograd(_combine_grads, setup_context=_remember_combine)


@_operator("hybrid_ep::combine_weights")
def _values_op(executor: str, handle_tensor: Tensor, w: Tensor, tokens: int, width: int) -> Tensor:
    with torch.no_grad():
        return _EXECUTORS[executor].combine_weights(w, Handle(_route_of(handle_tensor)))


@_values_op.register_fake
def _combine_weights_shape(_: str, handle_tensor: Tensor, w: Tensor, *size: int) -> Tensor:
    return w.new_empty(size, dtype=torch.float32)


@_operator("hybrid_ep::combine_weights_backward")
def _values_backward(
    executor: str, handle_tensor: Tensor, grad: Tensor, size: Sequence[int]
) -> Tensor:
    route = _route_of(handle_tensor)
    return values_backward(_EXECUTORS[executor].sequencer, route, route.slots.pack(grad))


@_values_backward.register_fake
def _values_backward_shape(
    _: str, handle_tensor: Tensor, grad: Tensor, size: Sequence[int]
) -> Tensor:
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


_values_op.register_autograd(_values_grads, setup_context=_remember_values)


def _tensor_of(route: RouteRecord) -> Tensor:
    handle_tensor = torch.zeros(1, dtype=torch.float32, device="cpu")
    setattr(handle_tensor.untyped_storage(), _TAG, route)
    return handle_tensor


def _route_of(handle_tensor: Tensor) -> RouteRecord:
    route = getattr(handle_tensor.untyped_storage(), _TAG, None)
    if route is None:
        raise InputError(
            "the handle of a compiled dispatch was copied, and has lost its routing: "
            "leave CPU tensors out of any offloading of saved tensors"
        )
    return route


def _private_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides. Compiled code may overwrite what an operator returns."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
