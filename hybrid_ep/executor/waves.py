"""A dispatch and its combine, cut into waves of tokens so that the experts can run beside them.

Each wave is a whole dispatch and a whole combine, on a side stream. All dispatches go first. One of
exact size makes the host wait, so each is launched only once the caller has queued its work on the
wave before. No kernel waits for another of its own rank: events order them.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from hybrid_ep.errors import InputError
from hybrid_ep.executor.buffers import lease_of
from hybrid_ep.executor.handle import Dispatched, Handle, Pending
from hybrid_ep.executor.side import IN_ORDER, Mark, SideStream
from hybrid_ep.executor.turns import Turns
from hybrid_ep.executor.validate import DispatchArgs, as_rows
from hybrid_ep.plan.plan import fits_side_stream
from hybrid_ep.plan.waves import MOST_WAVES, wave_sizes
from hybrid_ep.runtime.tensors import as_plain, is_plain
from hybrid_ep.runtime.torch_compat import outside_graph

if TYPE_CHECKING:
    from hybrid_ep.executor.executor import Executor

_READ = ("x", "topk_ids", "topk_weights", "routing_map", "scales")
_BY_TOKEN = (*_READ, "grad_proxy")


class _Answer(NamedTuple):
    """The arguments of a wave's combine, which are ready at `mark`."""

    mark: Mark
    y: Tensor
    handle: Handle
    weights: Tensor | None
    quantize: str | None


class Waves(Pending[Tensor]):
    """A started round trip. Iterate it for each wave's rows, and answer each with `combine`.

    Taking a wave orders the current stream after that wave's rows alone. `wait` orders it after the
    last combine, and gives the sums of all tokens.
    """

    __slots__ = ("_trip",)

    def __init__(self, trip: "Trip") -> None:
        super().__init__(trip.finish)
        self._trip = trip

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Dispatched:
        if (got := outside_graph(self._trip.receive)) is None:
            raise StopIteration
        return got

    def combine(
        self, y: Tensor, *, weights: Tensor | None = None, quantize: str | None = None
    ) -> None:
        """Returns the experts' output for the oldest wave that has had none. Leave it unchanged."""
        outside_graph(self._trip.answer, y, weights, quantize)


class Trip:
    """It takes two of `turns` for each of `waves`, and if one fails it refuses the rest.

    The waves' sizes are those for a batch of `span` tokens, or else of this one.
    """

    def __init__(
        self,
        ep: "Executor",
        turns: Turns,
        side: SideStream,
        args: DispatchArgs,
        waves: int,
        span: int | None = None,
    ) -> None:
        self._ep, self._turns, self._tracking = ep, turns, torch.is_grad_enabled()
        self._side = side
        self._unanswered: deque[Handle] = deque()
        self._answers: deque[_Answer] = deque()
        self._sums: list[Tensor] = []
        self._out: Tensor | None = None
        self._places: Sequence[Tensor | None] = [None] * waves
        self._unsent, self._over = deque([args]), False
        if waves > 1:
            self._step(self._cut, args, waves, span)
        self._forked = self._step(self._fork)
        self._landing: Dispatched | None = self._step(self._dispatch)

    def receive(self) -> Dispatched | None:
        """The next wave, if there is one."""
        got, self._landing = self._landing, None
        if got is None and self._unsent:
            got = self._step(self._dispatch)
        if got is not None:
            self._side.join(got.x, got.scales, got.weights, got.counts, got.offsets, got.topk_ids)
            self._unanswered.append(got.handle)
            self._step(self._combine_ready)
        return got

    def answer(self, y: Tensor, weights: Tensor | None = None, quantize: str | None = None) -> None:
        self._step(self._answer, y, weights, quantize)

    def finish(self) -> Tensor:
        self._step(self._require_answers)
        self._side.join(*self._sums)
        sums, self._sums, self._over = self._sums, [], True
        if self._out is not None:
            return self._out
        with torch.set_grad_enabled(self._tracking):
            return sums[0] if len(sums) == 1 else torch.cat(sums)

    def _cut(self, args: DispatchArgs, waves: int, span: int | None) -> None:
        """Checks the whole batch first, so that a mistake is named as the caller made it."""
        ep, calls = self._ep, self._ep._calls
        if args.handle is not None or args.low_latency:
            raise InputError("several waves take neither handle= nor low_latency=: leave it out")
        ids = calls.validator.dispatch(args, None, False)[1]
        if lease_of(args.x):
            raise InputError("a dispatch_buffer serves one call, not several waves: pass a tensor")
        if ids is not None and (recorder := calls.active_recorder()):
            placement = calls.validator.layout(args).spec.placement
            recorder.add(calls.sequencer.count, ids, placement)
        given = {name: t for name in _BY_TOKEN if (t := getattr(args, name)) is not None}
        read = {name: as_plain(name, t) for name, t in given.items() if name in _READ}
        sizes = wave_sizes(len(args.x), waves, span)
        parts: dict[str, Any] = {name: t.split(sizes) for name, t in (given | read).items()}
        self._unsent = deque(
            replace(args, **{name: part[wave] for name, part in parts.items()})
            for wave in range(waves)
        )
        if not self._tracking:
            self._out = torch.empty(sum(sizes), ep.hidden, dtype=ep.dtype, device=ep.device)
            self._places = self._out.split(sizes)

    def _fork(self) -> Mark:
        given = [getattr(part, name) for part in self._unsent for name in (*_READ, "global_scale")]
        return self._side.mark(
            self._out, *(t for t in given if isinstance(t, Tensor) and is_plain(t))
        )

    def _step(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The grad mode at the start counts. After a failure, nothing is left under way."""
        if self._over:
            raise InputError("these waves have ended, or have failed: start new ones")
        try:
            with self._turns, torch.set_grad_enabled(self._tracking):
                return work(*arguments)
        except BaseException:
            self._over = True
            self._side.join()
            raise

    def _dispatch(self) -> Dispatched:
        calls = self._turns.take()._calls
        recorder = calls.recorder
        if len(self._places) > 1:
            calls.recorder = None  # It has had the whole batch.
        try:
            with self._side.after(self._forked):
                return calls.dispatch(False, self._unsent.popleft())
        finally:
            calls.recorder = recorder

    def _answer(self, y: Tensor, weights: Tensor | None, quantize: str | None) -> None:
        if not self._unanswered:
            raise InputError("no wave awaits an answer: take the next one, and combine it once")
        y, weights = _plain("y", y), _plain("weights", weights)
        mark = self._side.mark(*(t for t in (y, weights) if isinstance(t, Tensor)))
        self._answers.append(_Answer(mark, y, self._unanswered.popleft(), weights, quantize))
        self._combine_ready()

    def _combine_ready(self) -> None:
        while self._answers and not self._unsent:
            mark, y, handle, weights, quantize = self._answers.popleft()
            out = self._places[len(self._sums)]
            with self._side.after(mark):
                calls = self._turns.take()._calls
                self._sums.append(
                    calls.combine(False, y, handle, weights, None, None, out, quantize)
                )

    def _require_answers(self) -> None:
        if left := len(self._unsent) + len(self._unanswered) + (self._landing is not None):
            raise InputError(f"{left} of the waves have had no combine: answer all before wait()")


def start_waves(ep: "Executor", args: DispatchArgs, waves: int) -> Waves:
    low_latency = args.low_latency is True
    with Turns([ep], low_latency):
        check_waves(waves)
    side = IN_ORDER if low_latency else side_of(ep)
    return Waves(Trip(ep, Turns([ep] * 2 * waves, low_latency and waves == 1), side, args, waves))


def check_waves(waves: object) -> None:
    if type(waves) is not int or not 1 <= waves <= MOST_WAVES:
        raise InputError(f"waves={waves!r} must be an integer from 1 to {MOST_WAVES}")


def side_of(ep: "Executor") -> SideStream:
    if ep._side is None:
        ep._side = IN_ORDER
        if ep.device.type == "cuda":
            room = torch.cuda.get_device_properties(ep.device).multi_processor_count
            if fits_side_stream(ep.plan, room):
                ep._side = SideStream(torch.cuda.Stream(ep.device, priority=-1))
    return ep._side


def combine_gradients(
    ep: "Executor", handle: Handle, rows: Tensor | None, values: Tensor | None, out: Tensor | None
) -> Tensor | None:
    """One call for the gradients of a dispatch's rows, summed into `out`, and of its weights."""
    route, sequencer = handle._route, ep._calls.sequencer
    rows = None if rows is None else as_rows(rows)
    given = (rows is not None, False, values is not None, False)
    prepared = sequencer.prepare_combine(route.layout, *given)
    by_slot = sequencer.combine(prepared, route, rows, None, values, None, out, None, None)[1]
    return None if by_slot is None else route.slots.unpack(by_slot)


def _plain(name: str, value: Any) -> Any:
    """A lazy tensor is made on the caller's stream. What is no tensor is left to the checks."""
    return as_plain(name, value) if isinstance(value, Tensor) else value
