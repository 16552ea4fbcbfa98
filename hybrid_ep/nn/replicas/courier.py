"""Moves experts to spare slots, and their gradients back, with an executor of its own.

An expert is cut into rows, and each slot is that executor's expert. So lending is a dispatch, and
returning is the combine along it, which adds an expert's replicas in a fixed order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid_ep.executor import Executor, Handle
from hybrid_ep.executor.turns import Turns
from hybrid_ep.nn.replicas.packing import ROW_BYTES, Packing, add, take


class Loans(NamedTuple):
    """A rank lends its experts at `places` to the slots in `targets`, and borrows `borrowed`.

    These may be bounds: the tensors are padded with -1, and borrowed experts come first, in the
    order of their slots.
    """

    places: Tensor
    targets: Tensor
    borrowed: int


class Trip(NamedTuple):
    """The way that `rows` rows of each lent expert took, and that their gradients take back."""

    places: Tensor
    rows: int
    handle: Handle


class Courier:
    """`ep` has room for `rows` rows of each lent expert. More take a turn for each such piece."""

    def __init__(self, ep: Executor, rows: int) -> None:
        self.ep, self.rows = ep, rows

    def turns(self, packing: Packing, routes: bool = False) -> Turns:
        """For a transfer by itself. If it `routes`, a call of `route` comes first."""
        return Turns([self.ep] * (routes + -(-packing.rows // self.rows)), False)

    def lend(
        self, turns: Turns, loans: Loans, packing: Packing, experts: Sequence[Tensor]
    ) -> tuple[Tensor, Trip]:
        """Gives the borrowed experts, packed. Where none came, they hold anything."""
        lent, rows = len(loans.places), min(self.rows, packing.rows)
        packed, ids = self.empty(lent, packing, rows), _ids(loans, rows)
        if lent:
            for tensor, out in zip(experts, packing.views(packed), strict=True):
                take(tensor, loans.places, out)
        pieces = []
        for piece in self._pieces(packed, rows):
            got = turns.take().dispatch(piece, ids, max_rows=loans.borrowed * rows)
            pieces.append(got.x)
        return _joined(pieces, loans.borrowed, rows), Trip(loans.places, rows, got.handle)

    def route(self, turns: Turns, loans: Loans, packing: Packing) -> Trip:
        """For gradients whose weights took no trip. Rows that hold anything go in their place."""
        rows, ep = min(self.rows, packing.rows), self.ep
        ids = _ids(loans, rows)
        anything = torch.empty(len(ids), ep.hidden, dtype=ep.dtype, device=ep.device)
        got = turns.take().dispatch(anything, ids, max_rows=loans.borrowed * rows)
        return Trip(loans.places, rows, got.handle)

    def settle(
        self,
        turns: Turns,
        trip: Trip,
        packing: Packing,
        packed: Tensor,
        grads: Sequence[Tensor | None],
    ) -> None:
        """Adds the `packed` gradients of all borrowed experts to their owners' `grads`."""
        pieces = [turns.take().combine(y, trip.handle) for y in self._pieces(packed, trip.rows)]
        if lent := len(trip.places):
            parts = packing.views(_joined(pieces, lent, trip.rows))
            for grad, part in zip(grads, parts, strict=True):
                if grad is not None:
                    add(grad, trip.places, part)

    def empty(self, experts: int, packing: Packing, rows: int) -> Tensor:
        """Room for packed experts, in whole pieces of `rows`."""
        width = -(-packing.rows // rows) * rows * ROW_BYTES
        return torch.empty(experts, width, dtype=torch.uint8, device=self.ep.device)

    def _pieces(self, packed: Tensor, rows: int) -> list[Tensor]:
        pieces = packed.view(self.ep.dtype).split(rows * self.ep.hidden, 1)
        return [piece.reshape(len(packed) * rows, self.ep.hidden) for piece in pieces]


def _ids(loans: Loans, rows: int) -> Tensor:
    targets = loans.targets
    return targets[:, None].expand(-1, rows, -1).flatten(0, 1) if len(targets) else targets


def _joined(pieces: list[Tensor], experts: int, rows: int) -> Tensor:
    packed = [piece.view(torch.uint8).view(experts, rows * ROW_BYTES) for piece in pieces]
    return packed[0] if len(packed) == 1 else torch.cat(packed, 1)
