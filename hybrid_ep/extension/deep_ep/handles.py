"""The handles of `Buffer`: tuples with DeepEP's items, which are worked out only when read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from hybrid_ep.executor import Dispatched, Handle, Pending
from hybrid_ep.extension.deep_ep import internals
from hybrid_ep.extension.deep_ep.dispatch_modes import hidden_from_modes
from hybrid_ep.extension.deep_ep.entry import PoolEntry
from hybrid_ep.extension.deep_ep.events import EventHandle


class LazyTuple(tuple[Any, ...]):
    """Callers check that a handle is a tuple. The real one is empty, and `_items` stands in.

    `arrival` is the end of a dispatch that ran on another stream.
    """

    arrival: EventHandle | None = None

    def __new__(cls, *_: object) -> Self:
        return tuple.__new__(cls)

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    @cached_property
    @hidden_from_modes
    def _items(self) -> tuple[Any, ...]:
        if self.arrival is not None:
            self.arrival.current_stream_wait()
        return self._work_out()

    def _work_out(self) -> tuple[Any, ...]:
        raise NotImplementedError


@dataclass(eq=False)
class NormalHandle(LazyTuple):
    """Six items on one node, and ten across nodes. Those of DeepEP's own channels are None.

    `width` counts the columns of the received ids.
    """

    entry: PoolEntry
    handle: Handle
    width: int
    is_token_in_rank: Tensor | None

    def _work_out(self) -> tuple[Any, ...]:
        ep = self.entry.ep
        came = internals.arrivals(ep, self.handle)
        ranks = torch.arange(ep.ranks, device=ep.device)
        ends = ((came.sources >= 0) & (came.sources <= ranks[:, None])).sum(1, dtype=torch.int32)
        if ep.plan.has_rails:
            origins = torch.stack((came.sources, came.tokens), 1)
            return self.is_token_in_rank, *[None] * 5, ends, origins, None, None
        prefix_matrix = ends[:, None] * (ranks == ep.rank)
        return prefix_matrix, None, None, came.tokens, self.is_token_in_rank, None


@dataclass(eq=False)
class LowLatencyHandle(LazyTuple):
    """Each row's source token, each source rank's `begin << 32 | count`, and three sizes.

    `ids_version` counts the writes to `ids` so far, and `fetched_at` those to `buffer`, the
    zero-copy buffer, when it was fetched.
    """

    entry: PoolEntry
    source: Handle | Pending[Dispatched]
    max_tokens: int
    ids: Tensor
    ids_version: int
    buffer: Tensor | None = None
    fetched_at: int = 0

    @property
    def handle(self) -> Handle:
        return self.source if isinstance(self.source, Handle) else self.source.wait().handle

    def _work_out(self) -> tuple[Any, ...]:
        ep = self.entry.ep
        experts, slab = len(ep.local_experts), ep.ranks * self.max_tokens
        came = internals.arrivals(ep, self.handle, slab)
        # A slot that has no row here lands in a spare slab.
        rows = came.rows.long().masked_fill(came.rows < 0, experts * slab)
        tokens = came.tokens.new_full(((experts + 1) * slab,), -1)
        tokens.scatter_(0, rows.flatten(), came.tokens[:, None].expand_as(rows).flatten())
        cells = (rows // slab * ep.ranks + came.sources.clamp(min=0)[:, None]).flatten()
        counts = rows.new_zeros((experts + 1) * ep.ranks).scatter_add_(
            0, cells, torch.ones_like(cells)
        )
        counts = counts.view(-1, ep.ranks)[:experts]
        ranges = (counts.cumsum(1) - counts) << 32 | counts
        return tokens.view(-1, slab)[:experts], ranges, self.max_tokens, ep.hidden, ep.num_experts
