"""From a call's ids to its counts, and from all ranks' counts to ids that name the slots.

Slot s, which is on rank `s // spares`, has the id E + s.
"""

from dataclasses import replace
from importlib.util import find_spec
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid_ep.plan import Cluster
from hybrid_ep.plan.replicas import SLACK, loans_of, most_copies, most_lent, plan_replicas

_BLOCK_IDS = 2048


class Counts(NamedTuple):
    """Each of the first `arrived[0] // pieces` rows has a rank's count of each expert, then that
    rank.

    A masked rank sends none. Nor does any in a trade that was refused, which is reported later.
    """

    rows: Tensor
    arrived: Tensor
    pieces: int


class Tables(NamedTuple):
    """A plan as one rank needs it, in int32.

    `replicas` has a row for each field of a `Replica`, with starts that count from this rank's
    first row of the expert. `places` has the local ids of the experts that this rank lends,
    ascending, and `targets` a row of slots for each. Both are padded with -1.
    """

    replicas: Tensor
    places: Tensor
    targets: Tensor


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("triton") is not None


class Router:
    """For one placement. It plans on the host."""

    def __init__(
        self, owners: list[int], rank: int, cluster: Cluster, spares: int, device: torch.device
    ) -> None:
        self.owners, self._rank, self._cluster, self._spares = owners, rank, cluster, spares
        self.ranks, self._slots = cluster.ranks, cluster.ranks * spares
        self._loans = (most_lent(spares), most_copies(cluster))
        self.placement = owners + [slot // spares for slot in range(self._slots)]

    def count(self, ids: Tensor, totals: Tensor) -> Tensor:
        """Adds each expert's rows to `totals`. The result is for `reroute`."""
        real = ids[(ids >= 0) & (ids < len(self.owners))]
        totals += torch.bincount(real, minlength=len(totals))
        return totals

    def plan(self, counts: Counts, computed: Tensor) -> Tables:
        """Adds the rows that this rank's slots take to their experts in `computed`."""
        arrived = counts.rows[: int(counts.arrived[0]) // counts.pieces]
        by_rank, senders = arrived[:, : len(self.owners)], arrived[:, len(self.owners)]
        totals, before = by_rank.sum(0).tolist(), by_rank[senders < self._rank].sum(0).tolist()
        absent = frozenset(range(self.ranks)).difference(senders.tolist())
        cluster = replace(self._cluster, masked=absent)
        plan = plan_replicas(totals, self.owners, cluster, self._spares)
        for expert, _, rows in plan[self._rank * self._spares :][: self._spares]:
            computed[expert] += rows
        own = [expert for expert, owner in enumerate(self.owners) if owner == self._rank]
        places, targets = loans_of([replica.expert for replica in plan], own, *self._loans)
        fields = [(e, start - before[e] if rows else 0, rows) for e, start, rows in plan]
        return Tables(*map(counts.rows.new_tensor, ([*zip(*fields, strict=True)], places, targets)))

    def reroute(self, ids: Tensor, counted: Tensor, tables: Tables) -> Tensor:
        """New ids, with a slot's in place of its expert's on the rows that it takes."""
        experts = len(self.owners)
        # An id that is too large must stay so, for the executor to refuse it.
        routed = torch.where(ids < experts, ids, ids.clamp(min=len(self.placement)))
        for slot, (expert, start, rows) in enumerate(tables.replicas.T.tolist()):
            if rows and start + rows > 0:
                own = (ids.view(-1) == expert).nonzero()[:, 0]
                routed.view(-1)[own[max(start, 0) : start + rows]] = experts + slot
        return routed


class DeviceRouter(Router):
    """The same on a GPU, with no wait on the host."""

    def __init__(
        self, owners: list[int], rank: int, cluster: Cluster, spares: int, device: torch.device
    ) -> None:
        from hybrid_ep.nn.replicas import kernels  # Triton comes only with torch's GPU builds.

        super().__init__(owners, rank, cluster, spares, device)
        self._kernels = kernels
        edges = [0, *accumulate(cluster.node_sizes)]
        self._layout = [torch.tensor(t, dtype=torch.int32, device=device) for t in (owners, edges)]
        domain = max(cluster.node_sizes)
        self._bins = max(32, _power_of_two(len(owners)))
        self._widths = [*map(_power_of_two, (domain, domain * spares, *self._loans))]

    def count(self, ids: Tensor, totals: Tensor) -> Tensor:
        experts = len(self.owners)
        by_block = totals.new_empty(-(-ids.numel() // _BLOCK_IDS), experts)
        with torch.cuda.device_of(ids):
            self._kernels.count[(len(by_block),)](
                ids, ids.numel(), totals, by_block, experts, self._bins, _BLOCK_IDS, num_warps=8
            )
        return by_block

    def plan(self, counts: Counts, computed: Tensor) -> Tables:
        rows, cluster = counts.rows, self._cluster
        tables = Tables(*map(rows.new_empty, ((3, self._slots), self._loans[:1], self._loans)))
        with torch.cuda.device_of(rows):
            self._kernels.plan[(len(cluster.node_sizes),)](
                *(rows, counts.arrived, *self._layout, *tables, computed, self._rank),
                *(rows.stride(0), counts.pieces, cluster.ranks, len(self.owners), self._spares),
                *(*self._loans, SLACK, self._bins, *self._widths),
                num_warps=1 if self._bins <= 512 else 8,
            )
        return tables

    def reroute(self, ids: Tensor, counted: Tensor, tables: Tables) -> Tensor:
        routed = torch.empty_like(ids)
        with torch.cuda.device_of(ids):
            self._kernels.reroute[(len(counted),)](
                *(ids, ids.numel(), counted, tables.replicas, routed),
                *(len(self.owners), self._slots, _power_of_two(self._slots), _BLOCK_IDS),
                num_warps=8,
            )
        return routed


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
