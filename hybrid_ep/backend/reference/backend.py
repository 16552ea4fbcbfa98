"""Moves rows by all-to-all exchanges, along the same hops as the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hybrid_ep.backend.fault.blame import ProgressMonitor
from hybrid_ep.backend.fault.masking import Maskable
from hybrid_ep.backend.fault.skips import SkipReason, bad_global_scale, stale_handle
from hybrid_ep.backend.interface import (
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
from hybrid_ep.backend.outputs import OutputSpec, private_buffer
from hybrid_ep.backend.reference.block_formats import from_mxfp8, to_mxfp8
from hybrid_ep.backend.reference.handshake import Handshake
from hybrid_ep.backend.reference.hop import Answer, Hop
from hybrid_ep.backend.reference.layout import RowPermutation
from hybrid_ep.backend.reference.link import AllToAll, ExchangeFailed
from hybrid_ep.backend.reference.payload import Payload
from hybrid_ep.backend.reference.router import ReferenceRoute, Router
from hybrid_ep.backend.scales import is_global_scale
from hybrid_ep.errors import CapacityError, Error, InputError, PeerError
from hybrid_ep.plan import Cluster
from hybrid_ep.plan.wire import block_count


class TorchBackend(Maskable):
    """Runs wherever torch.distributed does.

    Exchanges need their sizes on the host, so every call, even a started one, is over when it
    returns. Faults are still reported when the other backends would report them.
    """

    name = "torch"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cluster, self._shape = context.plan.cluster, context.plan.shape
        self._rank = context.peers.rank
        self._generation = 0
        self._wait_seconds = [0.0] * context.peers.size
        self._connect()
        self._fault: Error | None = None
        self._broken: PeerError | None = None
        self._buffers: dict[tuple[BufferKind, int], torch.Tensor] = {}
        self._expert_rows = [0] * self._shape.num_experts
        self._moved = {
            "dispatch": {"nvlink_rows": 0, "rail_rows": 0, "dropped_rows": 0},
            "combine": {"nvlink_rows": 0, "rail_rows": 0},
        }

    @classmethod
    def unusable(cls, context: Context) -> str | None:
        if torch.distributed.is_gloo_available():
            return None
        return "this build of torch has no gloo: install an official wheel"

    def dispatch(self, call: DispatchCall) -> Transfer[Delivery]:
        self._reject_capture()
        with self._turn("dispatch"):
            if call.routing is None:
                delivery, fault = self._dispatch_new(call)
            else:
                delivery, fault = self._dispatch_again(call, call.routing)
        if fault is not None and call.routing is None and call.spec.max_rows is None:
            raise fault
        self._fault = self._fault or fault
        return Transfer(delivery)

    def combine(self, call: CombineCall) -> Transfer[Combined]:
        self._reject_capture()
        with self._turn("combine"):
            fault = self._agree_on(call.turn, call.routing)
            self._fault = self._fault or fault
            if fault is not None or not _route_of(call.routing).hops:
                return Transfer(self._combine_nothing(call))
            out = None if call.y is None else self._combine_rows(call, call.y)
            values = None if call.values is None else self._combine_values(call, call.values)
            return Transfer(Combined(out, values))

    def refuse(self, lane: int | None) -> None:
        with self._turn("refusal"):
            self._handshake.take(SkipReason.REFUSED)

    def buffer(self, kind: BufferKind, index: int) -> torch.Tensor:
        if (kind, index) not in self._buffers:
            self._buffers[kind, index] = private_buffer(self._context, kind)
        return self._buffers[kind, index]

    def fault(self) -> Error | None:
        fault, self._fault = self._fault, None
        return self._broken or fault

    def synchronize(self) -> None:
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)

    def stats(self) -> dict[str, Any]:
        return {
            **{operation: dict(rows) for operation, rows in self._moved.items()},
            "expert_rows": list(self._expert_rows),
            "wait_seconds": list(self._wait_seconds),
        }

    def memory_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def halt(self) -> int:
        return 0

    def resume(self, cluster: Cluster, generation: int, epoch: int) -> None:
        self._monitor.close()
        self._link.close()
        self._cluster, self._generation = cluster, generation
        self._fault = self._broken = None
        try:
            self._connect()
        except (RuntimeError, Error) as error:
            self._broken = PeerError(f"the ranks could not connect under their new mask: {error}")

    def close(self) -> None:
        self._monitor.close()
        self._link.close()
        self._buffers.clear()

    def release(self) -> None:
        self.close()

    def _connect(self) -> None:
        context, cluster, generation = self._context, self._cluster, self._generation
        self._link = AllToAll(context, cluster.masked, generation)
        self._handshake = handshake = Handshake(self._link, self._wait_seconds)
        self._monitor = ProgressMonitor(context.peers, lambda: handshake.calls, cluster, generation)

    def _reject_capture(self) -> None:
        if self._context.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.refuse(None)
            raise InputError(
                "the torch backend waits on the host, so a CUDA graph cannot capture it: "
                "run this call eagerly, or use the intranode, nvshmem or ibgda backend"
            )

    @contextmanager
    def _turn(self, operation: str) -> Iterator[None]:
        """A call that ends half way leaves the ranks out of step, which breaks the backend."""
        if self._broken is not None:
            raise self._broken.with_traceback(None)
        try:
            with torch.no_grad():
                yield
        except ExchangeFailed as failure:
            self._broken = self._monitor.blame(
                self._handshake.calls, f"{operation} {failure.stage}", None
            )
            # Peers that now wait for this rank fail at once, and find the diagnosis in the store.
            self._link.close()
            raise self._broken from failure.__cause__
        except BaseException as error:
            self._broken = PeerError(
                f"this rank left call {self._handshake.calls} ({operation}) half way, on "
                f"{type(error).__name__}: close this executor and build a new one",
                [self._rank],
            )
            # Its peers will name this rank, because it no longer answers.
            self._monitor.close()
            self._link.close()
            raise

    def _dispatch_new(self, call: DispatchCall) -> tuple[Delivery, Error | None]:
        assert call.ids is not None
        ids = call.ids.long()
        signature, fault = _signature_of(call.turn, call.global_scale)
        if bad_id := self._bad_id(ids, len(call.spec.placement.owners)):
            signature, fault = SkipReason.BAD_ID, bad_id
        router = Router(self._cluster, self._rank, call.spec, ids if fault is None else ids[:0])
        objection, received = self._handshake.take(signature, router.counts())
        fault = fault or objection
        payload, hops = self._payload(call), []
        if fault is None:
            hops.append(self._carry(payload, router.first_hop(received)))
            if router.forwards:
                hops.append(self._carry(payload, router.second_hop(received, payload.ids)))
        else:
            payload.empty(0)
        permutation = router.permute(received, payload.ids)
        self._count_demand(call.spec, permutation)
        routing = Routing(
            spec=call.spec,
            tokens=len(ids),
            rows=permutation.rows,
            counts=torch.tensor(permutation.counts, dtype=torch.int32, device=ids.device),
            host_counts=list(permutation.counts) if call.spec.max_rows is None else None,
            offsets=permutation.offsets,
            topk_ids=permutation.topk_ids,
            rows_needed=torch.tensor(permutation.needed, dtype=torch.int32, device=ids.device),
            state=ReferenceRoute(tuple(hops), permutation, self._generation, payload.origins),
        )
        return payload.deliver(routing, permutation), fault or self._overflow(routing)

    def _dispatch_again(
        self, call: DispatchCall, routing: Routing
    ) -> tuple[Delivery, Error | None]:
        route = _route_of(routing)
        fault = self._agree_on(call.turn, routing, call.global_scale)
        payload = self._payload(call)
        if fault is None and route.hops:
            for hop in route.hops:
                self._carry(payload, hop)
        else:
            payload.empty(route.permutation.arrivals)
        return payload.deliver(routing, route.permutation), fault

    def _payload(self, call: DispatchCall) -> Payload:
        return Payload(call, OutputSpec.of_call(self._context, call), self._rank)

    def _carry(self, payload: Payload, hop: Hop) -> Hop:
        payload.table = hop.forward(self._link, payload.table)
        if payload.has_rows:
            self._count_rows("dispatch", hop.receives)
        return hop

    def _combine_rows(self, call: CombineCall, y: torch.Tensor) -> torch.Tensor:
        route = _route_of(call.routing)
        weights = call.weights
        if call.slot_weights is not None:
            payload = self._payload(
                DispatchCall(call.turn, call.routing.spec, None, weights=call.slot_weights)
            )
            for hop in route.hops:
                self._carry(payload, hop)
            weights = payload.deliver(call.routing, route.permutation).weights
        weights = None if weights is None else weights.reshape(-1)
        add_up = partial(route.permutation.summation, y, weights=weights)
        for hop in reversed(route.hops):
            if call.fp8 and hop is route.hops[0]:
                sums = self._back_as_fp8(hop, y, add_up)
            else:
                sums = hop.back(self._link, y, add_up)
            add_up = partial(hop.summation, sums)
            self._count_rows("combine", hop.sends)
        out = y.new_empty((call.routing.tokens, y.shape[1])) if call.out is None else call.out
        add_up(out, bias=call.bias)
        return out

    def _back_as_fp8(self, hop: Hop, y: torch.Tensor, add_up: Answer) -> torch.Tensor:
        """The sums cross as MXFP8, each with its scales after it, and come out as float32."""
        widths = [y.shape[1], block_count(self._shape, "mxfp8")]

        def add_and_cast(out: torch.Tensor) -> None:
            add_up(sums := y.new_empty((len(out), y.shape[1])))
            torch.cat(to_mxfp8(sums), 1, out=out)

        like = y.new_empty((0, sum(widths)), dtype=torch.uint8)
        return from_mxfp8(*hop.back(self._link, like, add_and_cast).split(widths, 1))

    def _combine_values(self, call: CombineCall, values: torch.Tensor) -> torch.Tensor:
        """One rank at most has a value for each slot, so adding them as integers keeps its bits."""
        route = _route_of(call.routing)
        if call.sum_slots:
            return self._sum_slots(route, values, call.routing.tokens)
        cells = route.permutation.collect_cells(values).view(torch.int32)
        for hop in reversed(route.hops):
            returned = hop.back(self._link, cells, partial(torch.Tensor.copy_, other=cells))
            cells = cells.new_zeros((hop.held, cells.shape[1])).index_add_(0, hop.picks, returned)
        return cells.view(torch.float32)

    def _sum_slots(self, route: ReferenceRoute, values: torch.Tensor, tokens: int) -> torch.Tensor:
        add_up = partial(route.permutation.summation, values)
        for hop in reversed(route.hops):
            add_up = partial(hop.summation, hop.back(self._link, values, add_up))
        sums = values.new_empty((tokens, values.shape[1]))
        add_up(sums)
        return sums

    def _combine_nothing(self, call: CombineCall) -> Combined:
        tokens, out, values = call.routing.tokens, None, None
        if call.y is not None:
            out = call.y.new_empty((tokens, self._shape.hidden)) if call.out is None else call.out
            out = out.zero_() if call.bias is None else out.copy_(call.bias)
        if call.values is not None:
            values = call.values.new_zeros((tokens, self._shape.top_k))
        return Combined(out, values)

    def _agree_on(
        self, turn: Turn, routing: Routing, global_scale: torch.Tensor | None = None
    ) -> Error | None:
        """Opens a call along `routing`, and gives the reason if it is skipped."""
        if _route_of(routing).generation != self._generation:
            self._handshake.take(SkipReason.STALE)
            return stale_handle()
        signature, fault = _signature_of(turn, global_scale)
        if overflow := self._overflow(routing):
            signature, fault = SkipReason.OVERFLOWED, overflow
        objection, _ = self._handshake.take(signature)
        return fault or objection

    def _bad_id(self, ids: torch.Tensor, known: int) -> InputError | None:
        experts = self._shape.num_experts
        allowed = ids.clamp(-1, known - 1)
        if torch.equal(ids, allowed):
            return None
        token, slot = (ids != allowed).nonzero()[0].tolist()
        return InputError(
            f"rank {self._rank}, token {token}: expert id {int(ids[token, slot])} is out of range; "
            f"use 0 to {experts - 1}, or -1 for no expert"
        )

    def _overflow(self, routing: Routing) -> CapacityError | None:
        spec, needed = routing.spec, _route_of(routing).permutation.needed
        if spec.drop or spec.max_rows is None or needed <= spec.max_rows:
            return None
        return CapacityError(
            f"rank {self._rank} needs {needed} rows but has room for {spec.max_rows}: "
            'raise max_rows, or pass overflow="drop"'
        )

    def _count_rows(self, operation: str, by_rank: list[int]) -> None:
        node = self._cluster.nodes[self._cluster.node_of[self._rank]]
        local = sum(by_rank[node.start : node.stop])
        self._moved[operation]["nvlink_rows"] += local
        self._moved[operation]["rail_rows"] += sum(by_rank) - local

    def _count_demand(self, spec: RouteSpec, permutation: RowPermutation) -> None:
        self._moved["dispatch"]["dropped_rows"] += permutation.dropped
        experts = spec.placement.experts[self._rank]
        for expert, rows in zip(experts, permutation.demand, strict=True):
            if expert < self._shape.num_experts:  # Else it is a spare slot.
                self._expert_rows[expert] += rows


def _signature_of(turn: Turn, global_scale: torch.Tensor | None) -> tuple[int, Error | None]:
    """It covers the global scale. A bad one gives a `SkipReason`, and this rank's error."""
    if global_scale is None:
        return turn.signature, None
    if not is_global_scale(global_scale.item()):
        return SkipReason.BAD_SCALE, bad_global_scale()
    return turn.signature ^ int(global_scale.view(torch.int32)), None


def _route_of(routing: Routing) -> ReferenceRoute:
    assert isinstance(routing.state, ReferenceRoute)
    return routing.state
