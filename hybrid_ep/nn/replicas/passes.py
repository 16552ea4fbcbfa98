"""The spare slots' part in a call of the layer: the steps that `ReplicaPlan` takes, with no copy.

The slots keep nothing between passes. Backward fills them again, from the matrices that autograd
saved, so any number of calls may be alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hybrid_ep.executor import Executor, Pending
from hybrid_ep.executor.turns import Turns
from hybrid_ep.nn.local import Matrices
from hybrid_ep.nn.replicas.balance import Balance
from hybrid_ep.nn.replicas.courier import Trip
from hybrid_ep.nn.replicas.packing import Packing
from hybrid_ep.nn.replicas.spares import Slots, Spares


def slots_for(count: int, matrices: Matrices) -> Slots:
    return Slots(count, Packing([m for m in matrices if m is not None]), matrices.down.dtype)


def spares_in_call(ep: Executor, count: object, fixed: bool) -> Spares | None:
    """Those on which a call takes turns, if they exist yet.

    A call of exact size does so even with a `count` of 0, or peers that gave more would wait for it
    until the timeout. One of `fixed` size may be compiled, or captured from before they existed.
    """
    return None if count == 0 and fixed else Spares.made(ep)


def forward_turns(ep: Executor, spares: Spares | None, waves: int) -> list[Executor]:
    """A dispatch and a combine for each wave. With spares, counts go first, and weights third."""
    first = [ep] * 2 if spares is None else [spares.courier.ep, ep] * 2
    return first + [ep] * 2 * (waves - 1)


class Filled(NamedTuple):
    """The experts in this rank's slots, if it has any. They lie in `packed`."""

    matrices: Matrices | None
    packed: Tensor
    trip: Trip


class Replicas:
    """One call's. It takes a turn to plan, and one for each `fill` and `settle`."""

    def __init__(
        self,
        spares: Spares,
        ep: Executor,
        turns: Turns,
        ids: Tensor,
        placement: Sequence[int] | None,
        count: int,
    ) -> None:
        self._spares, self.executor = spares, spares.courier.ep
        self._balance: Balance | None = None
        self.ids, self.placement = ids, placement
        if count:
            self._balance = balance = spares.balance(ep, turns, ids, placement)
            self.ids, self.placement = balance.ids, balance.placement
        else:
            spares.idle(turns)

    def fill(self, turns: Turns, own: Matrices, rows: Pending[Any], sms: int) -> Filled | None:
        """The weights travel beside the `rows`, if both transfers fit the rank's `sms`."""
        spares = self._spares
        if 2 * self.executor.sms > sms and self.executor.device.type == "cuda":
            rows.wait()
        if self._balance is None:
            spares.idle(turns)
            return None
        packing, given = spares.slots.packing, [m for m in own if m is not None]
        packed, trip = spares.courier.lend(turns, self._balance.loans(), packing, given)
        if not len(packed):
            return Filled(None, packed, trip)
        parts = iter(packing.views(packed))
        return Filled(Matrices(*[m if m is None else next(parts) for m in own]), packed, trip)  # type: ignore[arg-type]

    def settle(
        self, turns: Turns, filled: Filled, own: Matrices, grads: Sequence[Tensor | None]
    ) -> None:
        """Adds the replicas' gradients, which have taken their matrices' place, to `grads`."""
        grads = [grad for grad, m in zip(grads, own, strict=True) if m is not None]
        packing = self._spares.slots.packing
        self._spares.courier.settle(turns, filled.trip, packing, filled.packed, grads)
