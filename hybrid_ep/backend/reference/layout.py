"""Where the tokens that arrive at a rank go in its output."""

from functools import cached_property
from itertools import accumulate

import torch

from hybrid_ep.backend.interface import RouteSpec
from hybrid_ep.backend.reference.sums import Summation


class RowPermutation:
    """The output's rows for `local`: the arrivals' local expert ids, -1 for other ranks' experts.

    `order` lists the arrivals by source rank and token. A cell is one slot of one arrival.
    Row `_targets[i]` is a copy of arrival `_sources[i]`, and the targets ascend.
    """

    def __init__(
        self, spec: RouteSpec, local: torch.Tensor, order: torch.Tensor, experts: int
    ) -> None:
        self.arrivals, self._top_k = local.shape
        self._layout = spec.layout
        self.offsets: torch.Tensor | None = None
        self.topk_ids: torch.Tensor | None = None
        local = local.index_select(0, order)
        token, slot = (local >= 0).nonzero(as_tuple=True)
        expert = local[token, slot]
        cells = slot.add(order.index_select(0, token), alpha=self._top_k)
        self.demand: list[int] = torch.bincount(expert, minlength=experts).tolist()
        self.counts = self.demand
        if spec.layout == "plain":
            self._by_token(spec, local, order)
            self._cells, self._weight_cells = cells, slot.add(token, alpha=self._top_k)
            if self.dropped:
                kept = token < self.rows
                self._cells, self._weight_cells = cells[kept], self._weight_cells[kept]
                self.counts = torch.bincount(expert[kept], minlength=experts).tolist()
        else:
            self._by_expert(spec, expert, cells)

    def _by_token(self, spec: RouteSpec, local: torch.Tensor, order: torch.Tensor) -> None:
        self.needed = self.arrivals
        self.rows = rows = self.needed if spec.max_rows is None else spec.max_rows
        self.slab_rows = rows
        self.topk_ids = local.new_full((rows, self._top_k), -1)
        self.topk_ids[: self.arrivals] = local[:rows]
        self._sources = order[:rows]
        self._targets = torch.arange(min(rows, self.arrivals), device=order.device)
        self.dropped = max(0, self.arrivals - rows)

    def _by_expert(self, spec: RouteSpec, expert: torch.Tensor, cells: torch.Tensor) -> None:
        bounds = self._share_rows(spec, expert.device)
        expert, by_expert = expert.sort(stable=True)
        cells = cells.index_select(0, by_expert)
        row = torch.arange(expert.shape[0], device=expert.device)
        # Sorted cells are dense: each expert's move on by the padding that lies before it.
        dense = accumulate(self.demand, initial=0)
        shifts = [start - place for start, place in zip(bounds, dense, strict=True)]
        if any(shifts):
            row += row.new_tensor(shifts)[expert]
        self.counts = [min(n, bounds[e + 1] - bounds[e]) for e, n in enumerate(self.demand)]
        self.dropped = sum(self.demand) - sum(self.counts)
        if self.dropped:
            kept = row < row.new_tensor(bounds[1:])[expert]
            cells, row = cells[kept], row[kept]
        self._cells, self._weight_cells = cells, row
        self._sources, self._targets = cells // self._top_k, row

    def _share_rows(self, spec: RouteSpec, device: torch.device) -> list[int]:
        """Sizes the output, and gives where each expert's rows start, then where the last end."""
        if spec.layout == "batched":
            assert spec.max_rows is not None
            self.needed = max(self.demand, default=0)
            self.slab_rows = spec.max_rows
            self.rows = len(self.demand) * spec.max_rows
            return [expert * spec.max_rows for expert in range(len(self.demand) + 1)]
        bounds = list(accumulate((n + -n % spec.align for n in self.demand), initial=0))
        self.needed = bounds[-1]
        self.rows = self.needed if spec.max_rows is None else spec.max_rows
        self.slab_rows = self.rows
        bounds = [min(bound, self.rows) for bound in bounds]
        self.offsets = torch.tensor(bounds, dtype=torch.int32, device=device)
        return bounds

    @cached_property
    def _gather(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The arrival for each row up to the end, and those rows that are padding, if any."""
        end = min(self.needed, self.rows)
        if end == self._sources.shape[0]:
            return self._sources, None
        sources = self._sources.new_full((end,), -1)
        sources[self._targets] = self._sources
        return sources.clamp(min=0), (sources < 0).nonzero()[:, 0]

    @cached_property
    def summation(self) -> Summation:
        """Adds up each arrival's rows, in slot order."""
        if self._layout == "plain":
            return Summation(self._sources, self._targets, self.arrivals)
        by_slot = self._cells.argsort()
        return Summation(self._sources[by_slot], self._targets[by_slot], self.arrivals)

    def spread(self, arrived: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fills `out` from one row of each arrival. Unused rows are not even touched."""
        rows = out.view(self.rows, arrived.shape[1])
        if self._layout == "batched":
            rows.index_copy_(0, self._targets, arrived.index_select(0, self._sources))
        else:
            sources, padding = self._gather
            torch.index_select(arrived, 0, sources, out=rows[: len(sources)])
            if padding is not None:
                rows.index_fill_(0, padding, 0)
        return out

    def spread_cells(self, arrived: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fills the output's weights from a value in each cell, and the rest with zeros."""
        out.zero_().view(-1)[self._weight_cells] = arrived.reshape(-1)[self._cells]
        return out

    def collect_cells(self, values: torch.Tensor) -> torch.Tensor:
        """The inverse of `spread_cells`, with zeros in cells that have no row here."""
        out = values.new_zeros((self.arrivals, self._top_k))
        out.view(-1)[self._cells] = values.reshape(-1)[self._weight_cells]
        return out
