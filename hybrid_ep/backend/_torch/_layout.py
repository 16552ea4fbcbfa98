"""Where the tokens that arrive at a rank go in its output."""

from functools import cached_property

import torch

from hybrid_ep.backend._interface import RouteSpec
from hybrid_ep.backend._torch._sums import Summation


class Arrangement:
    """The output's rows for `local`: the arrivals' local expert ids, -1 for other ranks' experts.

    `order` lists the arrivals by source rank and token. A cell is one slot of one arrival.
    """

    def __init__(
        self, spec: RouteSpec, local: torch.Tensor, order: torch.Tensor, experts: int
    ) -> None:
        self.arrivals, self._top_k = local.shape
        self._layout = spec.layout
        self.offsets: torch.Tensor | None = None
        self.topk_ids: torch.Tensor | None = None
        local = local[order]
        token, slot = (local >= 0).nonzero().unbind(1)
        expert = local[token, slot]
        self.demand = torch.bincount(expert, minlength=experts)
        if spec.layout == "plain":
            row, kept = self._by_token(spec, local, token)
        else:
            row, kept = self._by_expert(spec, expert)
        self.rows = self.shape[0] * (self.shape[1] if spec.layout == "batched" else 1)
        self.counts = torch.bincount(expert[kept], minlength=experts)
        arrival, row, slot = order[token[kept]], row[kept], slot[kept]
        self._cells = arrival * self._top_k + slot
        if spec.layout == "plain":
            self._weight_cells = row * self._top_k + slot
            self._sources = order[: self.rows]
            self._targets = torch.arange(len(self._sources), device=order.device)
            self.dropped = self.arrivals - len(self._sources)
        else:
            self._weight_cells = row
            self._sources, self._targets = arrival, row
            self.dropped = len(kept) - len(row)

    def _by_token(
        self, spec: RouteSpec, local: torch.Tensor, token: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.needed = self.arrivals
        rows = self.needed if spec.max_rows is None else spec.max_rows
        self.shape: tuple[int, ...] = (rows,)
        self.topk_ids = local.new_full((rows, self._top_k), -1)
        self.topk_ids[: self.arrivals] = local[:rows]
        return token, token < rows

    def _by_expert(
        self, spec: RouteSpec, expert: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        demand = self.demand
        place = torch.empty_like(expert)
        place[expert.argsort(stable=True)] = torch.arange(len(expert), device=expert.device)
        ordinal = place - (demand.cumsum(0) - demand)[expert]
        if spec.layout == "batched":
            assert spec.max_rows is not None
            self.needed = max(demand.tolist(), default=0)
            self.shape = (len(demand), spec.max_rows)
            return expert * spec.max_rows + ordinal, ordinal < spec.max_rows
        offsets = torch.cat([demand.new_zeros(1), (demand + -demand % spec.align).cumsum(0)])
        self.needed = int(offsets[-1])
        rows = self.needed if spec.max_rows is None else spec.max_rows
        self.shape = (rows,)
        self.offsets = offsets.clamp(max=rows).int()
        row = offsets[expert] + ordinal
        return row, row < rows

    @cached_property
    def _gather(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The arrival for each row up to the end, and which of those rows are padding."""
        sources = self._sources.new_full((min(self.needed, self.rows),), -1)
        sources[self._targets] = self._sources
        return sources.clamp(min=0), (sources < 0).nonzero()[:, 0]

    @cached_property
    def summation(self) -> Summation:
        """Adds up each arrival's rows, in slot order."""
        return Summation(self._sources, self._targets, self.arrivals)

    def spread(self, arrived: torch.Tensor) -> torch.Tensor:
        """The output for one row of each arrival. Unused rows are not even touched."""
        out = arrived.new_empty((*self.shape, arrived.shape[1]))
        rows = out.view(self.rows, arrived.shape[1])
        if arrived.element_size() == 1:  # FP8 tensors lack most indexing operations.
            rows, arrived = rows.view(torch.uint8), arrived.view(torch.uint8)
        if self._layout == "batched":
            rows.index_copy_(0, self._targets, arrived.index_select(0, self._sources))
        else:
            sources, padding = self._gather
            torch.index_select(arrived, 0, sources, out=rows[: len(sources)])
            rows.index_fill_(0, padding, 0)
        return out

    def spread_cells(self, arrived: torch.Tensor) -> torch.Tensor:
        """The output's weights, for a value in each cell."""
        shape = (self.rows, self._top_k) if self._layout == "plain" else self.shape
        out = arrived.new_zeros(shape)
        out.view(-1)[self._weight_cells] = arrived.reshape(-1)[self._cells]
        return out

    def collect_cells(self, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `spread_cells`, with zeros in cells that have no row here."""
        out = values.new_zeros((self.arrivals, self._top_k))
        out.view(-1)[self._cells] = values.reshape(-1)[self._weight_cells]
        return out
