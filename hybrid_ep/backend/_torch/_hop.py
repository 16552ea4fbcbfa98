"""One stage of a token's path: a crossing from rank to rank, and the way back."""

from dataclasses import dataclass
from functools import cached_property

import torch

from hybrid_ep.backend._torch._sums import Summation


@dataclass
class Hop:
    """Of `held` rows, `picks` leave. `sends` and `receives` count the rows by rank."""

    stage: str
    held: int
    picks: torch.Tensor
    sends: list[int]
    receives: list[int]

    @classmethod
    def to(cls, stage: str, wanted: torch.Tensor, receives: list[int]) -> "Hop":
        """The hop that takes row `i` to rank `r` wherever `wanted[r, i]`."""
        picks = wanted.nonzero()[:, 1].contiguous()
        return cls(stage, wanted.shape[1], picks, wanted.sum(1).tolist(), receives)

    @cached_property
    def summation(self) -> Summation:
        """Adds up what comes back for each held row, by ascending rank."""
        returned = torch.arange(len(self.picks), device=self.picks.device)
        return Summation(self.picks, returned, self.held)


def wanted_by(ids: torch.Tensor, receivers: torch.Tensor, ranks: int) -> torch.Tensor:
    """A boolean `[ranks, T]`: who receives each token.

    `receivers` has the rank for each expert and then one for the id -1. `ranks` there means nobody.
    """
    wanted = ids.new_zeros((ranks + 1, len(ids)), dtype=torch.bool)
    return wanted.scatter_(0, receivers[ids].T, True)[:ranks]
