"""Takes this rank's turns on the backend, so that it stays in step with its peers."""

import os
import weakref
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from hybrid_ep.backend import (
    Backend,
    CombineCall,
    Context,
    DispatchCall,
    Fp8,
    RouteSpec,
    Turn,
)
from hybrid_ep.backend.interface import (
    CombineResult,
    DispatchResult,
    Finish,
    RunCombine,
    RunDispatch,
)
from hybrid_ep.errors import CapacityError, ConfigError, Error
from hybrid_ep.executor.handle import LayoutSpec, RouteRecord
from hybrid_ep.plan.wire import BLOCKS
from hybrid_ep.runtime.dropped import dropper
from hybrid_ep.runtime.torch_compat import Guard, raw_stream, untraced

Run = TypeVar("Run", RunDispatch, RunCombine)
Result = DispatchResult | CombineResult

_DISPATCH, _COMBINE = 1, 2
_SIGNATURE_MASK = 2**63 - 1
_MOST_PREPARED = 4096

_CAPTURED: set["Sequencer"] = set()
"""A CUDA graph holds no reference to what it uses, so these live until they are closed."""


@dataclass(slots=True)
class PreparedDispatch:
    """What follows from a dispatch's options, whatever its numbers of tokens and rows.

    `signature` is its part of a turn's. `run` is the backend's, from the first turn on. `alike`
    passes tensors like some that needed no conversion, of which only the lengths need a check.
    `layout` is that of the latest new routing, which was given `max_rows`. `tables` says that a
    caller gets the routing's counts, offsets and ids.
    """

    signature: int
    fp8: Fp8 | None
    run: RunDispatch | None = None
    alike: Guard | None = None
    layout: LayoutSpec | None = None
    max_rows: int | None = None
    tables: bool = True

    @classmethod
    def of(
        cls, layout: LayoutSpec, rows: bool, weights: bool, fp8: Fp8 | None, scales: Tensor | None
    ) -> "PreparedDispatch":
        wire = 0 if fp8 is None else _wire_key(fp8, scales)
        return cls(hash((_DISPATCH, layout.key, rows, weights, wire)), fp8)


@dataclass(slots=True)
class PreparedCombine:
    """The same for a combine."""

    signature: int
    sum_slots: bool = False
    fp8: bool = False
    run: RunCombine | None = None
    alike: Guard | None = None
    bias_alike: Guard | None = None
    out_alike: Guard | None = None


Prepared = TypeVar("Prepared", PreparedDispatch, PreparedCombine)
CallKey = tuple[object, ...]


class Sequencer:
    """Numbers the calls, gives them workspaces and signatures, and raises the faults they leave.

    A started call holds a `flight_slot` below `in_flight`, which also numbers its workspace.
    Blocking calls have none, and share the spare workspace. Signatures name a handle by its age in
    turns, and flight slots are the lowest free, so that neither depends on history: one rank may
    replay a CUDA graph while another replays a different one, or runs the same calls eagerly.

    `prepared` is the one cache of calls. A turn is the same with it or without, so ranks may differ
    in what they have there.
    """

    def __init__(self, backend: Backend, context: Context) -> None:
        self.backend = backend
        self.count = 0
        self.closed = False
        self.prepared: dict[CallKey, PreparedDispatch | PreparedCombine] = {}
        self._on_gpu = context.device.type == "cuda"
        self._nvtx = self._on_gpu and os.environ.get("HYBRID_EP_NVTX") == "1"
        self._spare = context.plan.shape.in_flight
        self._has_workspaces = context.plan.shape.decode_tokens > 0
        self._started: list[tuple[Result, object, int] | None] = [None] * self._spare
        self._finished_early: set[int] = set()
        self._abandoned_at = -1
        self._gpu_index = context.device.index
        self._captured_turns: set[int] = set()
        self._captured_routes: set[RouteRecord] = set()
        self._on_drop = weakref.finalize(self, dropper(), backend.release)
        self._on_drop.atexit = False

    def remember(self, key: CallKey, prepared: Prepared) -> Prepared:
        if len(self.prepared) >= _MOST_PREPARED:
            del self.prepared[next(iter(self.prepared))]
        self.prepared[key] = prepared
        return prepared

    def prepare_combine(
        self,
        layout: LayoutSpec,
        rows: bool,
        weights: bool,
        values: bool,
        slot_weights: bool,
        sum_slots: bool = False,
        fp8: bool = False,
    ) -> PreparedCombine:
        """The flags say which tensors the call has, and the last two are `CombineCall`'s."""
        key = (_COMBINE, layout.key, rows, weights, values, slot_weights, sum_slots, fp8)
        prepared = self.prepared.get(key)
        if type(prepared) is PreparedCombine:
            return prepared
        return self.remember(key, PreparedCombine(hash(key), sum_slots, fp8))

    def dispatch(
        self,
        prepared: PreparedDispatch,
        spec: RouteSpec,
        route: RouteRecord | None,
        x: Tensor | None,
        ids: Tensor | None,
        weights: Tensor | None,
        scales: Tensor | None,
        flight_slot: int | None,
        zero_unused: bool,
        poll: bool = True,
        global_scale: Tensor | None = None,
    ) -> DispatchResult:
        """Without `poll`, faults stay for the next turn, which belongs to the same call."""
        signature, lane = self._take(prepared.signature, spec.low_latency, route, flight_slot)
        started, routing = flight_slot is not None, None if route is None else route.routing
        run, tables = prepared.run, prepared.tables
        if run is None:
            turn = Turn(signature, lane, started)
            tensors = (x, ids, routing, weights, scales)
            call = DispatchCall(turn, spec, *tensors, prepared.fp8, global_scale)
            run = prepared.run = self._traced("hybrid_ep.dispatch", self.backend.prepare(call))
        fault = self.backend.fault() if poll else None
        try:
            result = run(
                signature,
                lane,
                started,
                spec,
                x,
                ids,
                routing,
                weights,
                scales,
                global_scale,
                tables,
                zero_unused,
            )
        except Error:
            self._prefer(fault)
            raise
        if fault is None and route is None and spec.max_rows is None:
            fault = self.backend.fault()  # The host has waited, so earlier calls have ended.
        if fault is not None:
            self._raise(fault, result[-1])
        return result

    def combine(
        self,
        prepared: PreparedCombine,
        route: RouteRecord,
        y: Tensor | None,
        weights: Tensor | None,
        values: Tensor | None,
        bias: Tensor | None,
        out: Tensor | None,
        slot_weights: Tensor | None,
        flight_slot: int | None,
    ) -> CombineResult:
        low_latency, routing = route.layout.spec.low_latency, route.routing
        signature, lane = self._take(prepared.signature, low_latency, route, flight_slot)
        started, run = flight_slot is not None, prepared.run
        if run is None:
            turn = Turn(signature, lane, started)
            tensors = (y, weights, values, bias, out, slot_weights)
            call = CombineCall(turn, routing, *tensors, prepared.sum_slots, prepared.fp8)
            run = prepared.run = self._traced("hybrid_ep.combine", self.backend.prepare(call))
        fault = self.backend.fault()
        try:
            result = run(
                signature, lane, started, routing, y, weights, values, bias, out, slot_weights
            )
        except Error:
            self._prefer(fault)
            raise
        if fault is not None:
            self._raise(fault, result[-1])
        return result

    def dispatch_along(
        self, route: RouteRecord, x: Tensor | None, weights: Tensor | None, poll: bool = True
    ) -> DispatchResult:
        """A blocking dispatch of tensors that are already as backends take them."""
        layout, has_rows, has_weights = route.layout, x is not None, weights is not None
        key = (_DISPATCH, layout.key, has_rows, has_weights)
        prepared = self.prepared.get(key)
        if type(prepared) is not PreparedDispatch:
            prepared = PreparedDispatch.of(layout, has_rows, has_weights, None, None)
            self.remember(key, prepared).tables = False
        spec = layout.spec
        return self.dispatch(prepared, spec, route, x, None, weights, None, None, False, poll)

    def combine_along(
        self,
        route: RouteRecord,
        y: Tensor | None,
        values: Tensor | None,
        bias: Tensor | None = None,
        sum_slots: bool = False,
    ) -> CombineResult:
        """A blocking, unweighted combine of such tensors."""
        prepared = self.prepare_combine(
            route.layout, y is not None, False, values is not None, False, sum_slots
        )
        return self.combine(prepared, route, y, None, values, bias, None, None, None)

    @untraced()
    def refuse(self, low_latency: bool, started: bool) -> None:
        """Takes the turn of a call whose arguments are wrong, in the workspace that peers use."""
        self.require_open()
        lane = None
        if low_latency and self._has_workspaces:
            lane = self._spare
            if started:
                lane = self._started.index(None) if None in self._started else self._finish_oldest()
        self.count += 1
        self.backend.refuse(lane)

    def free_flight_slot(self) -> int:
        if None not in self._started:
            raise CapacityError(
                f"in_flight={self._spare} started calls are unfinished: "
                "wait() for one first, or construct the executor with a larger in_flight"
            )
        return self._started.index(None)

    def hold(self, flight_slot: int, result: Result, inputs: object) -> None:
        """Keeps a started call's tensors alive, even if the caller drops its `Pending`."""
        self._started[flight_slot] = result, inputs, self.count

    def result_in(self, flight_slot: int) -> Result | None:
        """That of a started call, whose tensors hold their values once it is finished."""
        held = self._started[flight_slot]
        return held and held[0]

    def finish(self, flight_slot: int, result: Result) -> None:
        if self.closed:
            self.require_open()
        finish, held = result[-1], self._started[flight_slot]
        if held and held[0] is result:  # Else it was abandoned, and the slot is another's.
            self._started[flight_slot] = None
            if flight_slot in self._finished_early:
                self._finished_early.remove(flight_slot)
                return
        if finish is not None:
            finish()

    def abandon(self) -> None:
        """Frees the flight slots of all started calls."""
        self._started = [None] * self._spare
        self._finished_early.clear()
        self._abandoned_at = self.count

    def check(self) -> None:
        self.require_open()
        self.backend.synchronize()
        fault = self.backend.fault()
        if fault is not None:
            raise fault

    def capturing(self) -> bool:
        return self._on_gpu and torch.cuda.is_current_stream_capturing()

    def require_open(self) -> None:
        if self.closed:
            raise ConfigError("the executor is closed: construct a new one")

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._on_drop.detach()
            _CAPTURED.discard(self)
            self.backend.close()
            self.abandon()
            self.prepared.clear()
            self._captured_routes.clear()

    def _take(
        self, signature: int, low_latency: bool, route: RouteRecord | None, flight_slot: int | None
    ) -> tuple[int, int | None]:
        """Gives the next turn's signature and lane."""
        if self.closed:
            self.require_open()
        # The default stream cannot be captured, and is quicker to ask for.
        if self._on_gpu and raw_stream(self._gpu_index) and self.capturing():
            self._keep_for_graph(route)
        age = 0 if route is None else self.count - route.sequence_number
        self.count += 1
        free, lane = 0, None
        if low_latency:
            # Else ranks that swap a started and a blocking call would pair them crosswise.
            free = self._started.count(None)
            lane = self._spare if flight_slot is None else flight_slot
        # Tuples of integers hash alike in every process.
        return hash((signature, age, free)) & _SIGNATURE_MASK, lane

    def _keep_for_graph(self, route: RouteRecord | None) -> None:
        """A routing that was itself captured lies in a graph's pool, which keeps its memory."""
        _CAPTURED.add(self)
        if route is None:
            self._captured_turns.add(self.count)
        elif route.sequence_number not in self._captured_turns:
            self._captured_routes.add(route)

    def _finish_oldest(self) -> int:
        """Clears the workspace that peers within `in_flight` have most likely freed, and gives it.

        Its call keeps its flight slot, and its result, for `wait`.
        """
        held = [(call[2], slot, call[0]) for slot, call in enumerate(self._started) if call]
        _, flight_slot, result = min(held)
        if flight_slot not in self._finished_early and (finish := result[-1]) is not None:
            self._finished_early.add(flight_slot)
            finish()
            if not self.capturing():
                self.backend.synchronize()  # `wait` may come on any stream.
        return flight_slot

    def _traced(self, name: str, run: Run) -> Run:
        return torch.cuda.nvtx.range(name)(run) if self._nvtx else run

    def _prefer(self, fault: Error | None) -> None:
        """After a turn that raised: an earlier call's `fault` comes first."""
        if fault is not None and not self._mask_changed():
            self._raise(fault, None)

    def _raise(self, fault: Error, finish: Finish | None) -> NoReturn:
        """Ends the call with `fault`, and forgets those that followed from it.

        An earlier call's fault is raised only after this turn, which the peers take too.
        """
        if finish is not None:
            finish()
        if not self.capturing():
            self.backend.synchronize()
            later = self.backend.fault()
            if later is not None and self._mask_changed():
                fault = later
        raise fault from None

    def _mask_changed(self) -> bool:
        """Whether it did in this turn. No other fault may hide that, since it is told only once."""
        return self._abandoned_at == self.count


def _wire_key(fp8: Fp8, scales: Tensor | None) -> int:
    """Tells apart the forms in which quantized rows travel."""
    if fp8.format != "fp8":
        return hash((3, BLOCKS[fp8.format]))
    if scales is None:
        return hash((1, fp8.round_scale, fp8.pack))
    return hash((2, scales.shape[1], scales.dtype is torch.int32, fp8.pack))
