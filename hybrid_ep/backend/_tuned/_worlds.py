"""Fills in a `World` for each lane, and owns the device tables that they point to."""

from collections.abc import Sequence
from typing import Any

import torch

from hybrid_ep.allocator import Region
from hybrid_ep.backend._interface import Context
from hybrid_ep.backend._tuned._abi import World
from hybrid_ep.backend._tuned._faults import Report
from hybrid_ep.plan import Cluster, Lane

FIRST_EPOCH = 0
"""Where the calls' count starts. Tests move it to just below the wrap."""

_COUNTERS = (
    ("dispatch", "nvlink_rows"),
    ("dispatch", "rail_rows"),
    ("dispatch", "dropped_rows"),
    ("combine", "nvlink_rows"),
    ("combine", "rail_rows"),
)


class Worlds:
    def __init__(self, context: Context, region: Region, report: Report, rail_state: int) -> None:
        plan, rank = context.plan, context.peers.rank
        cluster, shape, tuning = plan.cluster, plan.shape, plan.tuning
        self._context = context
        self._tables: list[torch.Tensor] = []
        node = cluster.node_of[rank]
        self._members = cluster.nodes[node]

        lanes = 1 + len(plan.memory.decode)
        self.epochs = self.table([[FIRST_EPOCH] * max(plan.sms, tuning.decode_sms)] * lanes)
        self._totals = self.table([0] * (len(_COUNTERS) + shape.num_experts + cluster.ranks))
        counters, expert_rows, waited = self._split(self._totals)
        regions = [region.addresses[member] for member in self._members]
        self._buffers = self.table([[0] * len(regions)] * (1 + 2 * shape.in_flight))

        self._common = World(
            rank=rank,
            ranks=cluster.ranks,
            node=node,
            nodes=len(cluster.nodes),
            first_rank=self._members.start,
            node_size=len(self._members),
            hidden=shape.hidden,
            experts=shape.num_experts,
            top_k=shape.top_k,
            chunk_tokens=tuning.chunk_tokens,
            rail_depth=tuning.rail_depth,
            nvlink_depth=tuning.nvlink_depth,
            stage_ahead=tuning.stage_ahead,
            rank_bits=(cluster.ranks - 1).bit_length(),
            timeout_ns=int(min(context.timeout, 1e9) * 1e9),
            region=region.address,
            regions=self.table(regions).data_ptr(),
            buffers=self._buffers.data_ptr(),
            node_of=self._ints(cluster.node_of),
            rail_state=rail_state,
            first_failure=self.table([0]).data_ptr(),
            counters=counters.data_ptr(),
            expert_rows=expert_rows.data_ptr(),
            waited_ns=waited.data_ptr(),
            report=report.address,
            said=report.said_address,
            host_counts=report.counts_address,
        )
        self.streamed = self._streamed(cluster, rank)
        self.decode = [self._decode(cluster, rank, lane) for lane in range(lanes - 1)]

    def table(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """A tensor that lives as long as this object."""
        with torch.inference_mode(False):
            self._tables.append(torch.tensor(values, dtype=dtype, device=self._context.device))
        return self._tables[-1]

    def set_buffer(self, number: int, region: Region) -> None:
        """Lets the kernels find the node's copies of a zero-copy buffer."""
        addresses = [region.addresses[member] for member in self._members]
        self._buffers[number].copy_(torch.tensor(addresses))

    def stats(self) -> dict[str, Any]:
        counters, expert_rows, waited = self._split(self._totals.cpu())
        stats: dict[str, Any] = {"dispatch": {}, "combine": {}}
        for (call, name), total in zip(_COUNTERS, counters.tolist(), strict=True):
            stats[call][name] = total
        stats["expert_rows"] = expert_rows.tolist()
        stats["wait_seconds"] = [nanoseconds / 1e9 for nanoseconds in waited.tolist()]
        return stats

    def _split(self, totals: torch.Tensor) -> tuple[torch.Tensor, ...]:
        plan = self._context.plan
        return totals.split_with_sizes([len(_COUNTERS), plan.shape.num_experts, plan.cluster.ranks])

    def _ints(self, values: Sequence[Any]) -> int:
        return self.table(values, torch.int32).data_ptr()

    def _streamed(self, cluster: Cluster, rank: int) -> World:
        node, members = cluster.node_of[rank], self._members
        sources = [[0, 0]] * cluster.ranks
        for via, member in enumerate(members):
            for mailbox, source in enumerate(cluster.sources(member)):
                sources[source] = [via, mailbox]
        streams = cluster.sources(rank)
        own = streams.index(rank)

        home_links = []
        for other in _after(node, len(cluster.nodes)):
            forwarder, ranks = cluster.forwarder(rank, other), cluster.nodes[other]
            far = cluster.sources(forwarder).index(rank)
            home_links.append([forwarder, other, far, own, ranks.start, ranks.stop])
        forward_links = [
            [streams[stream], stream, node, stream, members.start, members.stop]
            for stream in _after(own, len(streams))
        ]
        return self._in_lane(self._context.plan.memory.streamed, 0)._replace(
            own_mailbox=own,
            streams=len(streams),
            own_stream=own,
            sources=self._ints(sources),
            home_links=self._ints(home_links),
            forward_links=self._ints(forward_links),
        )

    def _decode(self, cluster: Cluster, rank: int, lane: int) -> World:
        """Every source has a mailbox on this rank itself, which forwards for nobody."""
        local = rank - self._members.start
        return self._in_lane(self._context.plan.memory.decode[lane], 1 + lane)._replace(
            own_mailbox=rank,
            streams=1,
            sources=self._ints([[local, source] for source in range(cluster.ranks)]),
        )

    def _in_lane(self, lane: Lane, number: int) -> World:
        return self._common._replace(
            channel_tokens=lane.channel_tokens,
            rings=lane.rings,
            position_bits=((lane.channel_tokens << self._common.rank_bits) + 1).bit_length(),
            epochs=self.epochs[number].data_ptr(),
            parity_bytes=lane.parity_bytes,
            greeting_ordinals=lane.greeting.ordinals,
            greeting_counts=lane.greeting.counts,
            greeting_bytes=lane.greeting.nbytes,
            **{region.name: region.offset for region in lane.regions},
        )


def _after(own: int, count: int) -> list[int]:
    """All other numbers below `count`, from the next one round."""
    return [(own + step) % count for step in range(1, count)]
