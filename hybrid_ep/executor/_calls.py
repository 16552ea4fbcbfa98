"""Runs a call: checks it or refuses it, takes its turn, and builds its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from hybrid_ep._errors import InputError
from hybrid_ep._shortcuts import alias
from hybrid_ep.backend import Backend, Combined, Context, Delivery, Fp8, Transfer
from hybrid_ep.executor._autograd import (
    anchor_of,
    attach_combine,
    attach_dispatch,
    attach_values,
    needs_grad,
)
from hybrid_ep.executor._buffers import Buffers, Lease, State, end, lease_of
from hybrid_ep.executor._limits import within_limit
from hybrid_ep.executor._options import (
    CombineArgs,
    DispatchArgs,
    Options,
    check_repeat,
    fp8_of,
    signature_of,
)
from hybrid_ep.executor._recording import Recorder
from hybrid_ep.executor._results import Dispatched, Handle, Pending
from hybrid_ep.executor._route import Form, Route, Slots
from hybrid_ep.executor._tensors import Tensors, as_rows
from hybrid_ep.executor._turns import Turns
from hybrid_ep.plan import Placement

T = TypeVar("T")
_Checked = tuple[
    Route | None, Form, Slots, Fp8 | None, Tensor, Tensor | None, Tensor | None, Tensor | None
]
"""A dispatch's route, form, slots and FP8, then its rows, ids, weights and gradient source."""
_MOST_SIGNATURES = 4096


class Calls:
    """`dispatch` and `combine` return a `Pending` if `started`, and else the result."""

    def __init__(self, backend: Backend, context: Context, placement: Placement) -> None:
        self.context = context
        self.turns = Turns(backend, context)
        self._buffers = Buffers(backend, context)
        self.options = Options(context.plan.shape, placement, context.peers.rank)
        self.recorder: Recorder | None = None
        self._tensors = Tensors(context)
        self._hidden = context.plan.shape.hidden
        self._zero = torch.zeros((), dtype=context.dtype, device=context.device)
        self._was_low_latency = False
        self._passed: dict[object, tuple[Form, Slots, Fp8 | None]] = {}

    def dispatch(self, args: DispatchArgs, started: bool) -> Any:
        turns, x = self.turns, args.x
        try:
            place = turns.free_place() if started else None
            route, form, slots, fp8, rows, ids, weights, source = self._checked(args)
            if route is None and form.spec.max_rows is None and turns.capturing():
                raise InputError(
                    "a dispatch of exact size waits on the host, which a CUDA graph cannot "
                    "capture: give max_rows or low_latency=True"
                )
            lease = lease_of(x)
            if lease is not None:
                rows = self._buffers.accept("x", rows, lease, None)
        except Exception:
            self._buffers.spare(x, None)
            self._refuse(args.handle, args.low_latency is True, started)
            raise

        tracked = torch.is_grad_enabled() and needs_grad(source, weights)
        sent = (source, weights) if tracked else None
        scales = args.scales
        if tracked or scales is not None:
            rows, weights, scales = _detached(rows, weights, scales)
        if self.recorder is not None and ids is not None and not turns.capturing():
            self.recorder.add(turns.count, ids)
        born = turns.count
        try:
            transfer = turns.dispatch(form, route, rows, weights, ids, scales, fp8, place)
        finally:
            end(lease)
        if route is None:
            routing = transfer.result.routing
            batched = form.spec.layout == "batched"
            lead = (form.experts, form.spec.max_rows or 0) if batched else (routing.rows,)
            route = Route(self, born, form, slots, routing, lead)
            self._was_low_latency = form.spec.low_latency
        if place is None:
            return self._dispatched(transfer.result, route, args.handle, sent)
        result = partial(self._dispatched, transfer.result, route, args.handle, sent)
        return self._pending(place, transfer, lease, (args, rows, ids, weights), result)

    def combine(self, args: CombineArgs, started: bool) -> Any:
        turns, y, handle, out = self.turns, args.y, args.handle, args.out
        try:
            place = turns.free_place() if started else None
            route = self.route_of(handle)
            weights, topk_weights, bias = self._combine_inputs(args, route)
            lease = lease_of(y)
            rows = as_rows(y if lease is None else self._buffers.accept("y", y, lease, route))
        except Exception:
            self._buffers.spare(y, handle._route if isinstance(handle, Handle) else None)
            by_slot = args.topk_weights is not None and args.weights is None
            if by_slot and not _carries_weights(self._protocol_of(handle, None)):
                self._refuse(handle, None, False)  # The peers send their weights first.
            self._refuse(handle, None, started)
            raise

        if topk_weights is not None and not _carries_weights(route.form.spec.low_latency):
            weights, topk_weights = self.send_weights(route, topk_weights), None
        tracked = torch.is_grad_enabled() and needs_grad(y, weights, bias, anchor_of(handle), out)
        inputs = None
        if tracked:
            # Backward outlives a zero-copy buffer.
            inputs = (y.clone() if lease and needs_grad(weights) else y, weights, bias)
            rows, weights, bias = _detached(rows, weights, bias)
        direct = out if out is not None and not tracked and _can_fill(out, y, bias) else None
        lease = lease or self._buffers.lent_for(route)
        try:
            transfer = turns.combine(route, rows, weights, None, bias, direct, place, topk_weights)
        finally:
            end(lease)
        copy_to = out if direct is None else None
        if place is None:
            return self._combined(transfer.result, handle, inputs, copy_to)
        result = partial(self._combined, transfer.result, handle, inputs, copy_to)
        return self._pending(
            place, transfer, lease, (args, rows, weights, topk_weights, bias), result
        )

    def combine_weights(self, values: Tensor, handle: Handle) -> Tensor:
        try:
            route = self.route_of(handle)
            values = self._tensors.row_values("w", values, route.weights_shape)
        except Exception:
            self._refuse(handle, None, False)
            raise
        returned = self.turns.combine(route, None, values=values.detach()).result.values
        assert returned is not None
        if torch.is_grad_enabled() and needs_grad(values, anchor_of(handle)):
            returned = attach_values(self.turns, handle, returned, values)
        return route.slots.unpack(returned)

    def combine_buffer(self, handle: Handle) -> Tensor:
        self.turns.require_open()
        route = self.route_of(handle)
        return self._buffers.fetch("combine", route, route.lead)

    def dispatch_buffer(self, num_tokens: int) -> Tensor:
        self.turns.require_open()
        tokens = within_limit("num_tokens", num_tokens, InputError)
        return self._buffers.fetch("dispatch", None, (tokens,))

    def abandon(self) -> None:
        """Gives up the started calls and the buffers, in which the ranks may now differ."""
        self.turns.abandon()
        self._buffers.abandon()

    def route_of(self, handle: object) -> Route:
        if not isinstance(handle, Handle):
            raise InputError(f"handle must be a dispatch's .handle, not a {type(handle).__name__}")
        route = handle._route
        if route.owner is not self:
            raise InputError("handle belongs to another executor: use the one that dispatched")
        return route

    def _checked(self, args: DispatchArgs) -> _Checked:
        """A signature that has passed the checks, with nothing to convert, skips them."""
        x, weights = args.x, args.topk_weights
        try:
            signature = signature_of(args)
            passed = self._passed.get(signature)
        except (AttributeError, RuntimeError, TypeError):  # The checks say what is wrong.
            signature = passed = None
        if passed is not None:
            form, slots, fp8 = passed
            return None, form, slots, fp8, x, args.topk_ids, weights, x

        fp8 = fp8_of(args)
        route, form, slots, ids, tokens = self._route_rows(args)
        if weights is not None:
            weights = self._tensors.topk_weights(weights, tokens, slots)
        source, rows = self._gradient_source(args, tokens), as_rows(x)
        if signature and rows is x and ids is args.topk_ids and weights is args.topk_weights:
            if len(self._passed) == _MOST_SIGNATURES:
                self._passed.clear()
            self._passed[signature] = form, slots, fp8
        return route, form, slots, fp8, rows, ids, weights, source

    def _route_rows(
        self, args: DispatchArgs
    ) -> tuple[Route | None, Form, Slots, Tensor | None, int]:
        """Checks a dispatch's rows and their routing, which is either a route or new ids."""
        tensors, cast = self._tensors, args.scales is not None
        if args.handle is not None:
            route = self.route_of(args.handle)
            check_repeat(args, route)
            tokens = tensors.tokens(args.x, cast, route.form.spec.low_latency)
            if tokens != route.routing.tokens:
                raise InputError(f"x has {tokens} tokens, but its handle {route.routing.tokens}")
            return route, route.form, route.slots, None, tokens
        form = self.options.form(args)
        tokens = tensors.tokens(args.x, cast, form.spec.low_latency)
        ids, slots = tensors.routing(args.topk_ids, args.routing_map, tokens)
        return None, form, slots, ids, tokens

    def _gradient_source(self, args: DispatchArgs, tokens: int) -> Tensor | None:
        """The tensor that takes the rows' gradient. Checks what goes with rows already cast."""
        if args.scales is None:
            if args.grad_proxy is not None:
                raise InputError(
                    "grad_proxy= goes with scales=: other rows take their own gradient"
                )
            return args.x
        self._tensors.scales(args.scales, tokens)
        if args.grad_proxy is not None:
            return self._tensors.exact("grad_proxy", args.grad_proxy, (tokens, self._hidden))
        if args.x.requires_grad and torch.is_grad_enabled():
            raise InputError(
                "x is FP8 and requires grad, and autograd would round its gradient to FP8: "
                "give the rows from before the cast as grad_proxy=, or detach x"
            )
        return None

    def _dispatched(
        self,
        delivery: Delivery,
        route: Route,
        handle: Handle | None,
        sent: tuple[Tensor | None, Tensor | None] | None,
    ) -> Dispatched:
        x: Any = delivery.x
        weights, routing = delivery.weights, route.routing
        proxy = None
        if delivery.scales is not None:
            proxy = alias(self._zero, x.shape, (0, 0, 0)[: len(route.lead) + 1], 0)
        if sent is not None:
            received = (x if proxy is None else proxy, weights)
            rows, weights, anchor = attach_dispatch(self.turns, route, sent, received)
            x, proxy = (rows, None) if proxy is None else (x, rows)
            handle = Handle(route, anchor)
        elif handle is None or handle._anchor is not None:
            handle = Handle(route)
        return Dispatched(
            x,
            delivery.scales,
            routing.counts,
            routing.host_counts,
            routing.offsets,
            weights,
            routing.topk_ids,
            proxy,
            handle,
        )

    def _combine_inputs(
        self, args: CombineArgs, route: Route
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Checks a combine's tensors, and gives its weights, top-k weights and bias."""
        tensors, tokens = self._tensors, route.routing.tokens
        y, _, weights, topk_weights, bias, out = args
        tensors.exact("y", y, (*route.lead, self._hidden))
        if weights is not None or topk_weights is not None:
            if route.form.spec.layout == "plain":
                raise InputError("a plain row serves several experts: weight it before combine")
            if topk_weights is None:
                weights = tensors.row_values("weights", weights, route.lead)
            elif weights is None:
                topk_weights = tensors.topk_weights(topk_weights, tokens, route.slots)
            else:
                raise InputError("give weights or topk_weights, not both")
        if bias is not None:
            bias = tensors.exact("bias", bias, (tokens, self._hidden)).contiguous()
        if out is not None and lease_of(tensors.exact("out", out, (tokens, self._hidden))):
            raise InputError("out is a zero-copy buffer, which peers may read: use another tensor")
        return weights, topk_weights, bias

    def send_weights(self, route: Route, topk_weights: Tensor) -> Tensor | None:
        """The first turn of a combine that was given the sender's own weights."""
        transfer = self.turns.dispatch(route.form, route, None, topk_weights.detach(), poll=False)
        weights = transfer.result.weights
        if torch.is_grad_enabled() and topk_weights.requires_grad:
            return attach_dispatch(self.turns, route, (None, topk_weights), (None, weights))[1]
        return weights

    def _combined(
        self,
        combined: Combined,
        handle: Handle,
        inputs: tuple[Tensor, Tensor | None, Tensor | None] | None,
        copy_to: Tensor | None,
    ) -> Tensor:
        out = combined.out
        assert out is not None
        if inputs is not None:
            out = attach_combine(self.turns, handle, out, *inputs)
        if copy_to is None:
            return out
        with torch.set_grad_enabled(inputs is not None):
            return copy_to.copy_(out)

    def _pending(
        self,
        place: int,
        transfer: Transfer[Any],
        lease: Lease | None,
        inputs: object,
        result: Callable[[], T],
    ) -> Pending[T]:
        self.turns.hold(place, (transfer, inputs))
        if lease is not None:
            lease.state = State.SENT

        def collect() -> T:
            self.turns.finish(place, transfer)
            end(lease)
            return result()

        return Pending(collect)

    def _refuse(self, handle: object, low_latency: bool | None, started: bool) -> None:
        self.turns.refuse(self._protocol_of(handle, low_latency), started)

    def _protocol_of(self, handle: object, low_latency: bool | None) -> bool:
        """Whether a call is low-latency. For a wrong handle, guess that of the latest dispatch."""
        if isinstance(handle, Handle) and handle._route.owner is self:
            return handle._route.form.spec.low_latency
        return self._was_low_latency if handle is not None or low_latency is None else low_latency


def _carries_weights(low_latency: bool) -> bool:
    """Whether a combine takes the sender's weights to the experts within its own turn.

    That saves a launch, but leaves no tensor of them for a backward pass.
    """
    return low_latency and not torch.is_grad_enabled()


def _detached(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def _can_fill(out: Tensor, *inputs: Tensor | None) -> bool:
    """Whether a backend may write straight into `out`, while it reads `inputs`."""
    storage = out.untyped_storage()
    return out.is_contiguous() and not any(
        tensor is not None and tensor.untyped_storage() is storage for tensor in inputs
    )
