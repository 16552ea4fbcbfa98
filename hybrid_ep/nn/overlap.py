"""Asks the planner what a call of the layer should overlap, once for each shape.

The waves fix a pass's turns. So they follow only from what all ranks share, and a rank whose
matrices are wrong must find them too, to refuse as many turns as its peers take.
"""

from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from hybrid_ep.analysis.layer import HOPPER_SMS, even_traffic, schedule
from hybrid_ep.analysis.traffic import Traffic
from hybrid_ep.executor import Executor
from hybrid_ep.nn.call import Options
from hybrid_ep.nn.gemms import is_fast
from hybrid_ep.nn.local import Matrices
from hybrid_ep.plan.waves import MOST_WAVES


class Overlap(NamedTuple):
    """The waves are those of `span` tokens, or of the batch. `beside` is a `Schedule`'s."""

    waves: int = 1
    beside: int = 0
    span: int | None = None


def overlap_for(ep: Executor, matrices: Matrices, options: Options) -> Overlap:
    """It takes unchecked arguments, and never raises."""
    if options.low_latency is True:
        return Overlap()
    waves = options.waves if _within(options.waves, MOST_WAVES) else None
    if waves is None and (options.max_rows is not None or ep.backend == "torch"):
        waves = 1  # Each wave would need all of the room, or would wait on the host.
    if not is_fast(ep.device, ep.dtype):
        return Overlap(waves or 1, 2)  # torch's GEMMs take SMs as they find them free.
    if (planner := _PLANNERS.get(ep)) is None:
        planner = _PLANNERS[ep] = _Planner(ep)
    sms = options.sms if _within(options.sms, 2**31) else None
    return planner.overlap(matrices, sms or HOPPER_SMS, waves)


class _Planner:
    def __init__(self, ep: Executor) -> None:
        self._plan, self._topology = ep.plan, ep._setup.rated
        self._known: dict[int, dict[tuple[int, int | None], Overlap]] = {}

    def overlap(self, matrices: Matrices, sms: int, waves: int | None) -> Overlap:
        known = self._known.setdefault(inner := self._inner(matrices), {})
        if (sms, waves) not in known:
            best = schedule(self._traffic, self._topology, inner, sms, waves)
            span = self._plan.shape.max_tokens if waves is None else None
            known[sms, waves] = Overlap(best.waves, best.beside, span)
        return known[sms, waves]

    @cached_property
    def _traffic(self) -> Traffic:
        return even_traffic(self._plan)

    def _inner(self, matrices: Matrices) -> int:
        """Where the two matrices do not agree on it, that of an earlier call is the likeliest."""
        hidden, widths = self._plan.shape.hidden, []
        for matrix, axis, parts in ((matrices.down, 2, 1), (matrices.gate_up, 1, 2)):
            size = matrix.shape if isinstance(matrix, Tensor) and not matrix.is_nested else ()
            if len(size) == 3 and size[3 - axis] == hidden and size[axis] >= parts:
                widths.append(size[axis] // parts)
        return [*(w for w in widths if w in self._known), *widths, *self._known, 1][0]


_PLANNERS = WeakKeyDictionary[Executor, _Planner]()


def _within(count: object, most: int) -> bool:
    return type(count) is int and 1 <= count <= most
