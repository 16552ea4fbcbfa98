"""Describes a dispatch to its kernel, and allocates what it returns."""

import torch

from hybrid_ep.backend._interface import Context, Delivery, DispatchCall, RouteSpec, Routing
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._abi import Call
from hybrid_ep.backend._tuned._lanes import LaneQueue
from hybrid_ep.backend._tuned._routes import Route
from hybrid_ep.backend._tuned._runtime import Runtime
from hybrid_ep.plan import MOVING, round_up

_UNBOUNDED = 2**31 - 1


class Dispatcher:
    def __init__(self, context: Context, runtime: Runtime) -> None:
        self._runtime = runtime
        self._rank, self._shape = context.peers.rank, context.plan.shape
        self._device, self._dtype = context.device, context.dtype

    def prepare(self, call: DispatchCall, queue: LaneQueue, words: Call) -> Delivery:
        """Completes `words` for the launch that moves the rows. It may launch the count first."""
        spec, routing = call.spec, call.routing
        self._describe_rows(call, words)
        words.signature ^= words.pitch << 32 ^ words.note_pitch
        words.layout = _abi.LAYOUTS[spec.layout]
        words.local_experts = len(spec.placement.experts[self._rank])
        if routing is None:
            assert call.ids is not None
            routing = self._route(call.ids, spec, queue, words)
        else:
            queue.set_tokens(words, routing.tokens)
            words.route, words.entries = routing.state.address, routing.state.entries
        words.rows, words.slab_rows = routing.rows, routing.state.slab_rows
        return self._allocate(call, routing, words)

    def _describe_rows(self, call: DispatchCall, words: Call) -> None:
        x, weights, scales, fp8 = call.x, call.weights, call.scales, call.fp8
        if x is not None:
            words.x, words.x_stride = x.data_ptr(), x.stride(0) * x.itemsize
            words.item_bytes = 1 if fp8 else x.itemsize
            words.pitch = round_up(self._shape.hidden * words.item_bytes, 16)
        if fp8 is not None:
            pack = fp8.pack and (scales is None or scales.dtype == torch.float32)
            words.fp8 = (
                fp8.cast * _abi.CAST | fp8.round_scale * _abi.ROUND_SCALE | pack * _abi.PACK_SCALES
            )
            words.scale_words = self._shape.scale_groups if scales is None else scales.shape[1]
        if scales is not None:
            words.scales = scales.data_ptr()
            words.scale_row_stride, words.scale_column_stride = scales.stride()
        note_words = words.scale_words
        if weights is not None:
            words.weights = weights.data_ptr()
            note_words += self._shape.top_k
        words.note_pitch = round_up(4 * note_words, 16)
        # Peers can read a zero-copy buffer only if it holds the very bytes that travel.
        if fp8 is not None or words.pitch != words.x_stride:
            words.lends = 0

    def _route(self, ids: torch.Tensor, spec: RouteSpec, queue: LaneQueue, words: Call) -> Routing:
        queue.set_tokens(words, ids.shape[0])
        words.routes, words.ids, words.id_bytes = True, ids.data_ptr(), ids.itemsize
        words.align, words.drop = spec.align, spec.drop
        words.placement = self._runtime.placement(spec.placement)
        if spec.max_rows is None:
            routing = self._count(spec, queue, words)
        else:
            routing = _routing(spec, words, queue.new_route(words))
            routing.state.slab_rows = spec.max_rows
            routing.rows = spec.max_rows * (words.local_experts if spec.layout == "batched" else 1)
        if spec.layout == "plain":
            size = (routing.rows, self._shape.top_k)
            routing.topk_ids = torch.empty(size, dtype=torch.int64, device=self._device)
            words.topk_ids = routing.topk_ids.data_ptr()
        return routing

    def _count(self, spec: RouteSpec, queue: LaneQueue, words: Call) -> Routing:
        """Launches the count and waits for it.

        While the host wakes and allocates, the kernel stages a token for each worker. It also
        writes the route, unless room for the worst case would be too much for a handle to hold.
        """
        route = queue.new_route(words) if queue.sizes.worst_case_is_small else None
        words.phases, words.lead = _abi.GREET | _abi.COUNT, MOVING.workers
        words.rows = words.slab_rows = _UNBOUNDED
        words.ticket = self._runtime.report.new_ticket()
        queue.launch(queue.dispatch, words)
        routing = route and _routing(spec, words, route)

        counts = self._runtime.counts(words.ticket, words.local_experts)
        words.phases, words.routes = _abi.MOVE, routing is None
        routing = routing or _routing(spec, words, queue.new_route(words, counts.entries))
        routing.rows = routing.state.slab_rows = counts.rows
        routing.host_counts = counts.by_expert
        return routing

    def _allocate(self, call: DispatchCall, routing: Routing, words: Call) -> Delivery:
        layout, device = routing.spec.layout, self._device
        rows = (words.local_experts, words.slab_rows) if layout == "batched" else (words.rows,)
        x = scales = weights = None
        if call.x is not None:
            dtype = torch.float8_e4m3fn if call.fp8 else self._dtype
            x = torch.empty(*rows, self._shape.hidden, dtype=dtype, device=device)
            words.out = x.data_ptr()
        if call.fp8 is not None:
            scales = self._new_scales(call, words, rows, call.fp8.column_major)
            words.scales_out = scales.data_ptr()
            strides = (0, *scales.stride())[-3:]
            words.out_slab_stride, words.out_row_stride, words.out_column_stride = strides
        if call.weights is not None:
            size = (*rows, self._shape.top_k) if layout == "plain" else rows
            weights = torch.empty(size, dtype=torch.float32, device=device)
            words.weights_out = weights.data_ptr()
        return Delivery(routing, x, scales, weights)

    def _new_scales(
        self, call: DispatchCall, words: Call, rows: tuple[int, ...], column_major: bool
    ) -> torch.Tensor:
        width, dtype = (
            words.scale_words,
            torch.float32 if call.scales is None else call.scales.dtype,
        )
        if words.fp8 & _abi.PACK_SCALES:
            width, dtype = -(-width // 4), torch.int32
        if not column_major:
            return torch.empty(*rows, width, dtype=dtype, device=self._device)
        size = (*rows[:-1], width, round_up(rows[-1], 4))
        return torch.empty(size, dtype=dtype, device=self._device)[..., : rows[-1]].mT


def _routing(spec: RouteSpec, words: Call, route: Route) -> Routing:
    """All but what depends on the output's size."""
    counts = route.summary + 1
    offsets = counts + words.local_experts
    return Routing(
        spec=spec,
        tokens=words.tokens,
        rows=0,
        counts=route.memory[counts:offsets],
        host_counts=None,
        offsets=route.memory[offsets:] if spec.layout == "grouped" else None,
        topk_ids=None,
        rows_needed=route.memory[route.summary],
        state=route,
    )
