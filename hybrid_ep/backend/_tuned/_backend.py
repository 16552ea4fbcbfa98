"""Turns the executor's calls into kernel launches."""

from typing import Any, ClassVar

import torch

from hybrid_ep._errors import Error
from hybrid_ep.backend._interface import (
    Backend,
    BufferKind,
    CombineCall,
    Combined,
    Context,
    Delivery,
    DispatchCall,
    RouteSpec,
    Routing,
    Transfer,
    Turn,
)
from hybrid_ep.backend._tuned import _abi
from hybrid_ep.backend._tuned._abi import COUNT, GREET, LAYOUTS, MOVE, Call
from hybrid_ep.backend._tuned._buffers import Buffer
from hybrid_ep.backend._tuned._faults import Counts
from hybrid_ep.backend._tuned._gpu import Gpu
from hybrid_ep.backend._tuned._lanes import LaneQueue
from hybrid_ep.backend._tuned._outputs import Wire, new_scales, wire_of
from hybrid_ep.backend._tuned._routes import Route
from hybrid_ep.backend._tuned._runtime import Runtime
from hybrid_ep.backend._tuned._transport import Transport
from hybrid_ep.plan import WORKERS, round_up

_LEAD_TOKENS = 4 * WORKERS
"""Tokens that each SM stages while the host reads the counts and allocates: about 20 us of work."""


class TunedBackend(Backend):
    """A subclass gives its `name` and its `transport_type`."""

    transport_type: ClassVar[type[Transport]] = Transport
    gpu_type: ClassVar[type[Gpu]] = Gpu

    def __init__(self, context: Context) -> None:
        self._rank, self._shape = context.peers.rank, context.plan.shape
        self._device, self._dtype = context.device, context.dtype
        self._gpu = self.gpu_type(context.device)
        self._runtime = Runtime(context, self._gpu, self.transport_type)
        self._closed = False

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if (size := max(context.plan.cluster.node_sizes)) > _abi.MAX_NODE_SIZE:
            return f"a node has {size} ranks, and it takes {_abi.MAX_NODE_SIZE}: split the node"
        return cls.gpu_type.unusable_in_group(context)

    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]:
        runtime, spec, x, routing = self._runtime, call.spec, call.x, call.routing
        placement = runtime.placement(spec.placement)
        queue = self._enter(call.turn, routing)
        wire = wire_of(call, self._shape)
        buffer = self._buffer_of(x, "dispatch")
        in_place = (
            buffer and queue.streamed and x is not None and wire.pitch == x.stride(0) * x.itemsize
        )
        ids, scales = call.ids, call.scales
        words = Call(
            phases=GREET | MOVE,
            signature=call.turn.signature ^ wire.pitch << 32 ^ wire.note_pitch,
            crew=runtime.crews["dispatch"],
            tokens=routing.tokens if routing else len(ids),  # type: ignore[arg-type]
            origin=buffer.origin if buffer and in_place and not call.fp8 else 0,
            layout=LAYOUTS[spec.layout],
            local_experts=len(spec.placement.experts[self._rank]),
            x=_address(x),
            x_stride=0 if x is None else x.stride(0) * x.itemsize,
            item_bytes=wire.item_bytes,
            pitch=wire.pitch,
            note_pitch=wire.note_pitch,
            weights=_address(call.weights),
            routes=routing is None,
            ids=_address(ids),
            id_bytes=0 if ids is None else ids.itemsize,
            align=spec.align if spec.layout == "grouped" else 1,
            drop=spec.drop,
            placement=placement,
            fp8=wire.fp8,
            scale_words=wire.scale_words,
            scales=_address(scales),
            scale_row_stride=0 if scales is None else scales.stride(0),
            scale_column_stride=0 if scales is None else scales.stride(1),
        )
        if routing is None:
            counts = None
            if spec.max_rows is None:
                words = words._replace(lead=_LEAD_TOKENS, ticket=runtime.report.new_ticket())
                queue.dispatch(queue.stream, words._replace(phases=GREET | COUNT))
                counts = runtime.counts(words.ticket, words.local_experts)
            routing = self._new_routing(queue, spec, words, counts)
        delivery = self._new_delivery(call, wire, routing)
        words = _with_output(words, delivery)

        finish = None
        if call.turn.started:
            used = (x, ids, scales, call.weights, routing.state.memory, routing.topk_ids)
            finish = queue.start(
                queue.dispatch, words, (*used, delivery.x, delivery.scales, delivery.weights)
            )
        else:
            queue.dispatch(queue.stream, words)
        if buffer:
            runtime.buffers.lend(buffer, queue.stream, call.turn.started)
        return Transfer(delivery, finish)

    def combine(self, call: CombineCall) -> Transfer[Combined]:
        runtime, shape, routing, y = self._runtime, self._shape, call.routing, call.y
        queue = self._enter(call.turn, routing)
        route: Route = routing.state
        out, values = call.out, None
        if y is not None and out is None:
            out = torch.empty(
                (routing.tokens, shape.hidden), dtype=self._dtype, device=self._device
            )
        if call.values is not None:
            values = call.values.new_empty((routing.tokens, shape.top_k))
        buffer = self._buffer_of(y, "combine")
        words = Call(
            phases=GREET | MOVE,
            signature=call.turn.signature,
            crew=runtime.crews["combine_in_place" if buffer else "combine"],
            tokens=routing.tokens,
            origin=buffer.origin if buffer and queue.streamed else 0,
            route=route.address,
            entries=route.entries,
            layout=LAYOUTS[routing.spec.layout],
            x=_address(y),
            x_stride=0 if y is None else y.stride(0) * y.itemsize,
            out=_address(out),
            pitch=0 if y is None else round_up(shape.row_bytes, 16),
            note_pitch=0 if values is None else round_up(4 * shape.top_k, 16),
            weights=_address(call.weights),
            weights_out=_address(values),
            values=_address(call.values),
            bias=_address(call.bias),
        )
        finish = None
        if call.turn.started:
            used = (y, call.weights, call.values, call.bias, route.memory, out, values)
            finish = queue.start(queue.combine, words, used)
        else:
            queue.combine(queue.stream, words)
        if buffer:
            runtime.buffers.lend(buffer, queue.stream, call.turn.started)
        return Transfer(Combined(out, values), finish)

    def refuse(self, lane: int | None) -> None:
        if self._runtime.report.aborted:
            return
        queue = self._enter(Turn(_abi.REFUSED, lane, started=False), None)
        queue.dispatch(queue.stream, Call(phases=GREET | MOVE, signature=_abi.REFUSED))

    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        return self._runtime.buffers.fetch(kind, index)

    def fault(self) -> Error | None:
        return self._runtime.fault()

    def synchronize(self) -> None:
        self._runtime.synchronize()

    def stats(self) -> dict[str, Any]:
        self.synchronize()
        return self._runtime.worlds.stats()

    def memory_bytes(self) -> int:
        return self._runtime.region.nbytes + self._runtime.buffers.nbytes

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime.close()

    def _enter(self, turn: Turn, routing: Routing | None) -> LaneQueue:
        runtime = self._runtime
        if runtime.report.aborted:
            raise runtime.failure()
        queue = runtime.streamed if turn.lane is None else runtime.decode[turn.lane]
        queue.enter(turn.started)
        if routing is not None and (stream := self._gpu.current()) != routing.state.stream:
            self._gpu.share(routing.state.memory, stream)
        return queue

    def _buffer_of(self, rows: torch.Tensor | None, kind: BufferKind) -> Buffer | None:
        buffers = self._runtime.buffers.by_address
        buffer = buffers.get(rows.data_ptr()) if buffers and rows is not None else None
        return buffer if buffer and buffer.kind == kind else None

    def _new_routing(
        self, queue: LaneQueue, spec: RouteSpec, words: Call, counts: Counts | None
    ) -> Routing:
        experts = words.local_experts
        slab_rows = counts.rows if counts else spec.max_rows or 0
        rows = slab_rows * experts if spec.layout == "batched" else slab_rows
        entries = counts.entries if counts else queue.sizes.most_entries
        first_entry, summary = queue.sizes.offsets(experts, entries)
        memory = torch.empty(summary + 2 * experts + 2, dtype=torch.int32, device=self._device)
        address = memory.data_ptr()
        route = Route(
            memory, address, address + 4 * first_entry, experts, slab_rows, self._gpu.current()
        )
        offsets = topk_ids = None
        if spec.layout == "grouped":
            offsets = memory[summary + 1 + experts :]
        elif spec.layout == "plain":
            topk_ids = torch.empty(
                (rows, self._shape.top_k), dtype=torch.int64, device=self._device
            )
        return Routing(
            spec=spec,
            tokens=words.tokens,
            rows=rows,
            counts=memory[summary + 1 : summary + 1 + experts],
            host_counts=counts.by_expert if counts else None,
            offsets=offsets,
            topk_ids=topk_ids,
            rows_needed=memory[summary],
            state=route,
        )

    def _new_delivery(self, call: DispatchCall, wire: Wire, routing: Routing) -> Delivery:
        layout, route, device = routing.spec.layout, routing.state, self._device
        rows = (route.local_experts, route.slab_rows) if layout == "batched" else (routing.rows,)
        x = scales = weights = None
        if call.x is not None:
            dtype = torch.float8_e4m3fn if call.fp8 else self._dtype
            x = torch.empty((*rows, self._shape.hidden), dtype=dtype, device=device)
        if call.fp8:
            scales = new_scales(call, wire, rows, device)
        if call.weights is not None:
            size = (*rows, self._shape.top_k) if layout == "plain" else rows
            weights = torch.empty(size, dtype=torch.float32, device=device)
        return Delivery(routing, x, scales, weights)


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _with_output(words: Call, delivery: Delivery) -> Call:
    routing, scales = delivery.routing, delivery.scales
    route: Route = routing.state
    strides = (0, 0, 0) if scales is None else (0, *scales.stride())[-3:]
    return words._replace(
        phases=MOVE if words.ticket else GREET | MOVE,
        route=route.address,
        entries=route.entries,
        rows=routing.rows,
        slab_rows=route.slab_rows,
        out=_address(delivery.x),
        weights_out=_address(delivery.weights),
        summary=routing.rows_needed.data_ptr(),
        topk_ids=_address(routing.topk_ids) if words.routes else 0,
        scales_out=_address(scales),
        out_slab_stride=strides[0],
        out_row_stride=strides[1],
        out_column_stride=strides[2],
    )
