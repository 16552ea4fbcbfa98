"""The one path of a call: find it prepared or prepare it, take its turn, and build its result."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from hybrid_ep.backend import Backend, Context
from hybrid_ep.backend.interface import DispatchResult
from hybrid_ep.errors import InputError
from hybrid_ep.executor.autograd import GraphBuilder, anchor_of, needs_grad
from hybrid_ep.executor.buffers import (
    LEASED,
    BufferLender,
    Lease,
    LeaseState,
    end_lease,
    lease_of,
)
from hybrid_ep.executor.handle import Dispatched, Handle, LayoutSpec, Pending, RouteRecord, Slots
from hybrid_ep.executor.recorder import Recorder
from hybrid_ep.executor.sequencer import (
    CallKey,
    PreparedCombine,
    PreparedDispatch,
    Result,
    Sequencer,
)
from hybrid_ep.executor.validate import (
    DispatchArgs,
    Validator,
    as_rows,
    check_repeat,
    fp8_of,
    one_of,
)
from hybrid_ep.plan import Placement
from hybrid_ep.plan.limits import owners_of, within_limit
from hybrid_ep.runtime.tensors import is_plain, require_eager
from hybrid_ep.runtime.torch_compat import Guard, Size, dispatch_modes, guard_of, untraced

T = TypeVar("T")

_Sent = tuple[Tensor | None, Tensor | None]
"""A dispatch's rows and weights, as autograd knows them."""
_Summed = tuple[Tensor, Tensor | None, Tensor | None]
"""A combine's rows, weights and bias, likewise."""


class Calls:
    """`dispatch` and `combine` return a `Pending` if `started`, and else the result."""

    def __init__(self, backend: Backend, context: Context, placement: Placement) -> None:
        self.context = context
        self.sequencer = Sequencer(backend, context)
        self.validator = Validator(context, placement)
        self.recorder: Recorder | None = None
        self._buffers = BufferLender(backend, context)
        self._graph = GraphBuilder(self.sequencer, context.device)
        self._zero = self._proxy = self._new_zero()
        self._proxy_size: Size = ()
        self._hidden = context.plan.shape.hidden
        self._was_low_latency = False

    def active_recorder(self) -> Recorder | None:
        """A graph's capture runs no call, so it records none."""
        return None if self.recorder is None or self.sequencer.capturing() else self.recorder

    @overload
    def dispatch(
        self, started: Literal[False], args: DispatchArgs, trains: bool = ...
    ) -> Dispatched: ...

    @overload
    def dispatch(
        self, started: Literal[True], args: DispatchArgs, trains: bool = ...
    ) -> Pending[Dispatched]: ...

    def dispatch(
        self, started: bool, args: DispatchArgs, trains: bool = False
    ) -> Dispatched | Pending[Dispatched]:
        """`trains` stands in for grad mode, if the caller keeps a graph of its own."""
        sequencer = self.sequencer
        try:
            flight_slot = sequencer.free_flight_slot() if started else None
            prepared, layout, route, x, ids, weights, slots, source = self._prepare_dispatch(args)
            spec, scale = layout.spec, args.global_scale
            if scale is not None:
                args.global_scale = scale = self.validator.global_scale(scale)
            if route is None and spec.max_rows is None and sequencer.capturing():
                raise InputError(
                    "a dispatch of exact size waits on the host, which a CUDA graph cannot "
                    "capture: give max_rows or low_latency=True"
                )
            lease = lease_of(args.x) if LEASED else None
            if lease is not None:
                x = self._buffers.accept("x", x, lease, None)
        except Exception:
            self._buffers.spare(args.x, None)
            self.refuse(args.handle, _is_set(args.low_latency), started)
            raise

        number = sequencer.count
        if ids is not None and (recorder := self.active_recorder()):
            recorder.add(number, ids, spec.placement)
        tracked = (source is not None and source.requires_grad) or (
            weights is not None and weights.requires_grad
        )
        sent = None
        if is_grad_enabled():
            sent = (source, weights) if tracked else None
            # Unused rows meet a zero gradient in the experts' backward, and zero times NaN is NaN.
            # The experts alone may train, but a captured low-latency call is taken for decode.
            trains = trains or tracked or not (spec.low_latency and sequencer.capturing())
        try:
            result = sequencer.dispatch(
                prepared,
                spec,
                route,
                x,
                ids,
                weights,
                args.scales,
                flight_slot,
                trains,
                True,
                scale,
            )
        finally:
            if lease is not None:
                end_lease(lease)
        if route is None:
            routing, self._was_low_latency = result[0], spec.low_latency
            size = layout.rows_shape or (routing.rows, self._hidden)
            route = RouteRecord(self.validator, number, layout, slots, routing, size)
        if trains:
            route.zeroed = True
        if flight_slot is None:
            return self._dispatched(result, route, args.handle, sent)
        inputs, parts = (args, x, ids, weights), (result, route, args.handle, sent)
        return self._pending(flight_slot, result, inputs, lease, self._dispatched, parts)

    @overload
    def combine(
        self,
        started: Literal[False],
        y: Tensor,
        handle: Handle,
        weights: Tensor | None = ...,
        topk_weights: Tensor | None = ...,
        bias: Tensor | None = ...,
        out: Tensor | None = ...,
        quantize: str | None = ...,
    ) -> Tensor: ...

    @overload
    def combine(
        self,
        started: Literal[True],
        y: Tensor,
        handle: Handle,
        weights: Tensor | None = ...,
        topk_weights: Tensor | None = ...,
        bias: Tensor | None = ...,
        out: Tensor | None = ...,
        quantize: str | None = ...,
    ) -> Pending[Tensor]: ...

    def combine(
        self,
        started: bool,
        y: Tensor,
        handle: Handle,
        weights: Tensor | None = None,
        topk_weights: Tensor | None = None,
        bias: Tensor | None = None,
        out: Tensor | None = None,
        quantize: str | None = None,
    ) -> Tensor | Pending[Tensor]:
        sequencer, rows, fp8 = self.sequencer, y, quantize is not None
        by_slot = topk_weights is not None and weights is None
        try:
            flight_slot = sequencer.free_flight_slot() if started else None
            route = self.validator.route_of(handle)
            if fp8:
                one_of("quantize", quantize, (None, "fp8"))
            prepared = sequencer.prepare_combine(
                route.layout, True, weights is not None, False, topk_weights is not None, False, fp8
            )
            tokens, size = route.routing.tokens, route.rows_shape
            if topk_weights is None:
                known = _is_known(prepared.alike, y, size, weights, size[:-1])
            else:
                known = route.slots is self.validator.all_slots and _is_known(
                    prepared.alike, y, size, topk_weights, (tokens, route.slots.top_k)
                )
            if known and bias is not None:
                known = _is_known(prepared.bias_alike, bias, (tokens, self._hidden))
            if known and out is not None:
                known = _is_known(prepared.out_alike, out, (tokens, self._hidden)) and not (
                    (LEASED and lease_of(out))
                    or (out.is_inference() and not is_inference_mode_enabled())
                )
            if not known:
                y, weights, topk_weights, bias = self._check_combine(
                    prepared, route, y, weights, topk_weights, bias, out
                )
                rows = as_rows(y)
            lease = lease_of(y) if LEASED else None
            if lease is not None:
                rows = as_rows(self._buffers.accept("y", y, lease, route))
        except Exception:
            self._buffers.spare(y, handle._route if isinstance(handle, Handle) else None)
            if by_slot and not _carries_weights(self._protocol_of(handle, None), fp8):
                self.refuse(handle, None, False)  # The peers send their weights first.
            self.refuse(handle, None, started)
            raise

        if topk_weights is not None and not _carries_weights(route.layout.spec.low_latency, fp8):
            weights, topk_weights = self.send_weights(route, topk_weights), None
            prepared = sequencer.prepare_combine(route.layout, True, True, False, False, False, fp8)
        summed = copy_to = None
        anchor = None if handle._anchor is None else anchor_of(handle)
        if is_grad_enabled() and needs_grad(y, weights, bias, anchor, out):
            # Backward outlives a zero-copy buffer.
            summed = (y.clone() if lease and needs_grad(weights) else y, weights, bias)
        if out is not None:
            if summed is None and (known or _is_dense(out)) and not _shares_memory(out, y, bias):
                increment_version(out)
            else:
                copy_to, out = out, None
        if lease is None and self._buffers.has_lent:
            lease = self._buffers.lent_for(route)
        try:
            result = sequencer.combine(
                prepared, route, rows, weights, None, bias, out, topk_weights, flight_slot
            )
        finally:
            if lease is not None:
                end_lease(lease)
        sums = result[0]
        assert sums is not None
        if flight_slot is not None:
            parts = (sums, handle, summed, copy_to)
            inputs = (y, handle, rows, weights, topk_weights, bias, copy_to)
            return self._pending(flight_slot, result, inputs, lease, self._combined, parts)
        return sums if summed is copy_to is None else self._combined(sums, handle, summed, copy_to)

    def combine_weights(self, values: Tensor, handle: Handle) -> Tensor:
        try:
            route = self.validator.route_of(handle)
            require_eager()
            values = self.validator.row_values("w", values, route.weights_shape)
        except Exception:
            self.refuse(handle, None, False)
            raise
        _, returned, _ = self.sequencer.combine_along(route, None, values)
        assert returned is not None
        if is_grad_enabled() and needs_grad(values, anchor_of(handle)):
            returned = self._graph.values(handle, returned, values)
        return route.slots.unpack(returned)

    def combine_buffer(self, handle: Handle) -> Tensor:
        self.sequencer.require_open()
        route = self.validator.route_of(handle)
        return self._buffers.fetch("combine", route, route.leading_shape)

    def dispatch_buffer(self, num_tokens: int) -> Tensor:
        self.sequencer.require_open()
        tokens = within_limit("num_tokens", num_tokens, InputError)
        return self._buffers.fetch("dispatch", None, (tokens,))

    def abandon(self) -> None:
        """Gives up the started calls and the buffers, in which the ranks may now differ."""
        self.sequencer.abandon()
        self._buffers.abandon()

    def send_weights(self, route: RouteRecord, topk_weights: Tensor) -> Tensor | None:
        """The first turn of a combine that was given the sender's own weights."""
        *_, weights, _ = self.sequencer.dispatch_along(route, None, topk_weights, poll=False)
        if is_grad_enabled() and topk_weights.requires_grad:
            return self._graph.dispatch(route, None, topk_weights, None, weights)[1]
        return weights

    def _prepare_dispatch(
        self, args: DispatchArgs
    ) -> tuple[
        PreparedDispatch,
        LayoutSpec,
        RouteRecord | None,
        Tensor,
        Tensor | None,
        Tensor | None,
        Slots,
        Tensor | None,
    ]:
        """Checks what is new in a call. The last five results are as `Validator.dispatch` gives."""
        x, ids, weights, max_rows = args.x, args.topk_ids, args.topk_weights, args.max_rows
        validator, scales, route = self.validator, args.scales, None
        if args.handle is not None:
            route = validator.route_of(args.handle)
            check_repeat(args, route)
        key: CallKey | None
        try:
            key = (
                args.layout,
                args.align,
                args.overflow,
                args.low_latency,
                args.quantize,
                args.scale_layout,
                args.scale_dtype,
                args.round_scale,
                args.global_scale is None,
                type(args.align),
                type(max_rows),
                weights is None,
                None if route is None else route.layout.key,
                None if args.placement is None else owners_of(args.placement, InputError),
                None if scales is None else (scales.dtype, scales.shape[1]),
            )
            prepared = self.sequencer.prepared.get(key)
        except (AttributeError, IndexError, RuntimeError, TypeError):  # The checks will say why.
            key = prepared = None

        if type(prepared) is not PreparedDispatch:
            prepared, fp8 = None, fp8_of(args)
            layout = validator.layout(args) if route is None else route.layout
        elif route is not None:
            layout, slots, tokens = route.layout, route.slots, route.routing.tokens
            if (
                args.grad_proxy is None
                and (weights is None or slots is validator.all_slots)
                and _is_known(
                    prepared.alike, x, (tokens, self._hidden), weights, (tokens, slots.top_k)
                )
            ):
                return prepared, layout, route, x, None, weights, slots, x
        else:
            assert prepared.layout is not None
            layout = prepared.layout
            if max_rows != prepared.max_rows:
                layout = validator.layout(args, layout.spec.placement)
                prepared.layout, prepared.max_rows = layout, max_rows
            most = validator.most_tokens[layout.spec.low_latency]
            if args.routing_map is args.grad_proxy is None and _is_known_dispatch(
                prepared.alike, most, x, ids, weights
            ):
                return prepared, layout, None, x, ids, weights, validator.all_slots, x

        checked = validator.dispatch(args, route, layout.spec.low_latency)
        if prepared is None:
            prepared = PreparedDispatch.of(layout, True, weights is not None, fp8, scales)
            if route is None:
                prepared.layout, prepared.max_rows = layout, max_rows
            if key is not None:
                self.sequencer.remember(key, prepared)
        unconverted = checked[0] is x and checked[1] is ids and checked[2] is weights
        if unconverted and scales is None and x.is_contiguous():
            prepared.alike = guard_of(*(t for t in (x, ids, weights) if t is not None))
        return prepared, layout, route, *checked

    def _check_combine(
        self,
        prepared: PreparedCombine,
        route: RouteRecord,
        y: Tensor,
        weights: Tensor | None,
        topk_weights: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Gives what `Validator.combine` does."""
        checked = self.validator.combine(route, y, weights, topk_weights, bias, out)
        unconverted = checked[0] is y and checked[1] is weights and checked[2] is topk_weights
        if unconverted and y.is_contiguous():
            factors = weights if topk_weights is None else topk_weights
            prepared.alike = guard_of(y) if factors is None else guard_of(y, factors)
            if bias is not None and checked[3] is bias:
                prepared.bias_alike = guard_of(bias)
            if out is not None and _is_dense(out):
                prepared.out_alike = guard_of(out)
        return checked

    def _dispatched(
        self, result: DispatchResult, route: RouteRecord, handle: Handle | None, sent: _Sent | None
    ) -> Dispatched:
        routing, x, scales, weights, _ = result
        on_host, proxy = routing.host_counts, None
        assert x is not None
        if scales is not None:
            proxy = self._grad_proxy(route.rows_shape)
        if sent is not None:
            rows, weights, anchor = self._graph.dispatch(
                route, sent[0], sent[1], x if proxy is None else proxy, weights
            )
            assert rows is not None
            x, proxy = (rows, None) if proxy is None else (x, rows)
            handle = Handle(route, anchor)
        elif handle is None or handle._anchor is not None:
            handle = Handle(route)
        return Dispatched(
            x,
            scales,
            routing.counts,
            on_host if on_host is None else on_host.copy(),
            routing.offsets,
            weights,
            routing.topk_ids,
            proxy,
            handle,
        )

    def _grad_proxy(self, size: Size) -> Tensor:
        """Proxies share one zero, which saves a launch, until a caller writes to it."""
        if size != self._proxy_size or self._zero._version:
            # Selective checkpointing must see the same operators when it recomputes.
            with untraced() if dispatch_modes() else nullcontext():
                if self._zero._version:
                    self._zero = self._new_zero()
                self._proxy, self._proxy_size = self._zero.expand(size), size
        return self._proxy.detach()

    def _new_zero(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.tensor(0, dtype=self.context.dtype, device=self.context.device)

    def _combined(
        self, out: Tensor, handle: Handle, summed: _Summed | None, copy_to: Tensor | None
    ) -> Tensor:
        if summed is not None:
            out = self._graph.combine(handle, out, *summed)
        if copy_to is None:
            return out
        with torch.set_grad_enabled(summed is not None):
            return copy_to.copy_(out)

    def _pending(
        self,
        flight_slot: int,
        result: Result,
        inputs: object,
        lease: Lease | None,
        build: Callable[..., T],
        arguments: tuple[object, ...],
    ) -> Pending[T]:
        self.sequencer.hold(flight_slot, result, inputs)
        if lease is not None:
            lease.state = LeaseState.SENT
        tracking = is_grad_enabled()
        return Pending(self._collect, (flight_slot, result, lease, tracking, build, arguments))

    def _collect(
        self,
        flight_slot: int,
        result: Result,
        lease: Lease | None,
        tracking: bool,
        build: Callable[..., T],
        arguments: tuple[object, ...],
    ) -> T:
        self.sequencer.finish(flight_slot, result)
        if lease is not None:
            end_lease(lease)
        if tracking and not is_grad_enabled():  # The mode at the start counts.
            with torch.inference_mode(False), torch.enable_grad():
                return build(*arguments)
        return build(*arguments)

    def refuse(self, handle: object, low_latency: bool | None, started: bool) -> None:
        self.sequencer.refuse(self._protocol_of(handle, low_latency), started)

    def _protocol_of(self, handle: object, low_latency: bool | None) -> bool:
        """Whether a call is low-latency. For a wrong handle, guess that of the latest dispatch."""
        if isinstance(handle, Handle) and handle._route.owner is self.validator:
            return handle._route.layout.spec.low_latency
        return self._was_low_latency if handle is not None or low_latency is None else low_latency


def _carries_weights(low_latency: bool, fp8: bool) -> bool:
    """Whether a combine takes the sender's weights to the experts within its own turn.

    That saves a launch, but leaves no tensor of them for a backward pass. It also leaves the
    source to weight single rows, which for `fp8` sums is too late.
    """
    return low_latency and not fp8 and not is_grad_enabled()


def _is_dense(out: Tensor) -> bool:
    return is_plain(out) and out.is_contiguous()


def _shares_memory(out: Tensor, y: Tensor, bias: Tensor | None) -> bool:
    """If so, a backend must not write straight into `out`, while it reads the others."""
    storage = out.untyped_storage()
    return y.untyped_storage() is storage or (
        bias is not None and bias.untyped_storage() is storage
    )


def _is_known_dispatch(alike: Guard | None, most: int, x: Any, ids: Any, weights: Any) -> bool:
    """Whether the tensors need no full check. This covers what a guard overlooks, too.

    Shapes are read first, since a nested tensor has none and must not reach the guard.
    """
    if alike is None or forward_ad._current_level >= 0 or dispatch_modes():
        return False
    try:
        if (tokens := x.shape[0]) != ids.shape[0] or tokens > most:
            return False
        if weights is None:
            return alike(x, ids) and (not tokens or (x.data_ptr() > 0 and ids.data_ptr() > 0))
        if tokens != weights.shape[0] or not alike(x, ids, weights):
            return False
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False
    return not tokens or (x.data_ptr() > 0 and ids.data_ptr() > 0 and weights.data_ptr() > 0)


def _is_known(
    alike: Guard | None, rows: Any, size: Size, weights: Any = None, weights_size: Size = ()
) -> bool:
    """The same for tensors whose sizes a handle gives."""
    if alike is None or forward_ad._current_level >= 0 or dispatch_modes():
        return False
    try:
        if rows.shape != size:
            return False
        if weights is None:
            return alike(rows) and (rows.data_ptr() > 0 or 0 in size)
        if weights.shape != weights_size or not alike(rows, weights):
            return False
    except (AttributeError, RuntimeError):
        return False
    return (rows.data_ptr() > 0 and weights.data_ptr() > 0) or 0 in size


def _is_set(option: object) -> bool:
    """For an option that is unchecked, and may be anything."""
    try:
        return bool(option)
    except (RuntimeError, ValueError):
        return False
