"""One stage of a token's path: a crossing from rank to rank, and the way back."""

from collections.abc import Callable
from functools import cached_property

import torch

from hybrid_ep.backend.reference.link import AllToAll
from hybrid_ep.backend.reference.sums import Summation

Answer = Callable[[torch.Tensor], object]
"""Fills in the rows that it is given."""


class Hop:
    """Takes this rank's row `i` to rank `r` wherever `wanted[r, i]`.

    `sends` and `receives` count the rows on each link. Rows that stay use none, and are written
    once: a buffer holds the rows that leave, those that stay and those that come, in that order.
    Its first two parts are what this rank picked, and its last two what arrived.
    """

    def __init__(
        self, stage: str, rank: int, wanted: torch.Tensor, sends: list[int], receives: list[int]
    ) -> None:
        self._stage = stage
        self.held = wanted.shape[1]
        self.sends, self.receives = list(sends), list(receives)
        staying, self.sends[rank], self.receives[rank] = self.sends[rank], 0, 0
        self._leaving = sum(self.sends)
        self._size = self._leaving + staying + sum(self.receives)
        self._parts = [sum(self.sends[:rank]), staying, sum(self.sends[rank:])]
        self._by_rank = wanted.nonzero(as_tuple=True)[1]
        lower, own, higher = self._by_rank.split_with_sizes(self._parts)
        self.picks = torch.cat([lower, higher, own])

    @cached_property
    def summation(self) -> Summation:
        """Adds up what comes back for each held row, by ascending rank."""
        below, staying, above = self._parts
        places = torch.arange(len(self.picks), device=self.picks.device)
        lower, higher, own = places.split([below, above, staying])
        return Summation(self._by_rank.contiguous(), torch.cat([lower, own, higher]), self.held)

    def forward(self, link: AllToAll, held: torch.Tensor) -> torch.Tensor:
        """The rows that arrive: this rank's own, then those of the others by rank."""
        buffer, picked = held.new_empty((self._size, held.shape[1])), len(self.picks)
        torch.index_select(held, 0, self.picks, out=buffer[:picked])
        link.exchange(
            buffer[: self._leaving], self.sends, buffer[picked:], self.receives, self._stage
        )
        return buffer[self._leaving :]

    def back(self, link: AllToAll, like: torch.Tensor, answer: Answer) -> torch.Tensor:
        """Has `answer` write a row for each arrival, and gives the row that each pick got."""
        buffer, picked = like.new_empty((self._size, like.shape[1])), len(self.picks)
        answer(buffer[self._leaving :])
        link.exchange(
            buffer[picked:], self.receives, buffer[: self._leaving], self.sends, self._stage
        )
        return buffer[:picked]


def wanted_by(ids: torch.Tensor, receivers: torch.Tensor, ranks: int) -> torch.Tensor:
    """A boolean `[ranks, T]`: who receives each token.

    `receivers` has the rank for each expert and then one for the id -1. `ranks` there means nobody.
    """
    wanted = ids.new_zeros((ranks + 1, len(ids)), dtype=torch.bool)
    return wanted.scatter_(0, receivers[ids].T, True)[:ranks]
