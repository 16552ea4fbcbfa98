"""Fills in a `DevComm` for each workspace, and owns the device tables that they point to."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import torch

from hybrid_ep.allocator import Region
from hybrid_ep.backend.cuda.faults import HostReport
from hybrid_ep.backend.cuda.link_model import LinkModel, link_model
from hybrid_ep.backend.cuda.peer_tables import PeerTables, low_latency_tables, normal_tables
from hybrid_ep.backend.interface import Context
from hybrid_ep.plan import Cluster, Workspace
from hybrid_ep.plan.abi import Counters, DevComm, Epochs
from hybrid_ep.plan.c_layout import sizeof
from hybrid_ep.plan.replicas import most_ids

FIRST_EPOCH = 0
"""Where the calls' count starts. Tests move it to just below the wrap."""

_COUNTERS = [field.name.split("_") for field in fields(Counters)]


class DevComms:
    def __init__(
        self, context: Context, region: Region, report: HostReport, transport_state: int
    ) -> None:
        plan, rank = context.plan, context.peers.rank
        cluster, shape, tuning = plan.cluster, plan.shape, plan.tuning
        self._context = context
        self._tables: list[torch.Tensor] = []
        self._device_tables: list[dict[str, torch.Tensor]] = []
        self._members = cluster.nodes[cluster.node_of[rank]]

        workspaces = 1 + len(plan.memory.decode)
        most_channels = max(plan.sms, tuning.decode_sms)
        words = sizeof(Epochs) // 8 * most_channels
        self.epochs = self.table([[FIRST_EPOCH] * words] * workspaces)
        self._ids = most_ids(shape.num_experts, cluster.ranks)
        self._totals = self.table([0] * (len(_COUNTERS) + self._ids + cluster.ranks))
        counters, expert_rows, waited = self._split(self._totals)
        self._region = region
        self._regions = self.table([region.addresses[member] for member in self._members])
        self._buffers = self.table([[0] * len(self._members)] * (1 + 2 * shape.in_flight))
        self._first_failure = self.table([0])

        model = link_model(plan.links) or LinkModel(0, 0)
        self._common = DevComm(
            rank=rank,
            ranks=cluster.ranks,
            nodes=len(cluster.nodes),
            first_rank=self._members.start,
            node_size=len(self._members),
            smallest_node=min(cluster.node_sizes),
            hidden=shape.hidden,
            top_k=shape.top_k,
            chunk_tokens=tuning.chunk_tokens,
            rail_depth=tuning.rail_depth,
            nvlink_depth=tuning.nvlink_depth,
            stage_ahead=tuning.stage_ahead,
            read_ahead=tuning.read_ahead_kib << 10,
            push_window=tuning.push_window,
            push_places=tuning.push_places,
            sum_batch=tuning.sum_batch,
            rank_batch=tuning.rank_batch,
            workspaces=workspaces,
            most_channels=most_channels,
            stalls=plan.memory.normal.offset_of("stalls"),
            rank_bits=(cluster.ranks - 1).bit_length(),
            timeout_ns=int(min(context.timeout, 1e9) * 1e9),
            link_read_ns=model.read_ns,
            link_ns_per_mib=model.ns_per_mib,
            link_clocks=plan.memory.normal.offset_of("link_clocks"),
            region=region.address,
            regions=self._regions.data_ptr(),
            buffers=self._buffers.data_ptr(),
            transport_state=transport_state,
            first_failure=self._first_failure.data_ptr(),
            counters=counters.data_ptr(),
            expert_rows=expert_rows.data_ptr(),
            waited_ns=waited.data_ptr(),
            report=report.address,
            signatures=report.signatures_address,
            host_counts=report.counts_address,
        )
        self.normal, *self.decode = map(
            self._comm_for, range(workspaces), self._peer_tables(cluster, 0)
        )

    def table(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """A tensor that lives as long as this object."""
        with torch.inference_mode(False):
            self._tables.append(torch.tensor(values, dtype=dtype, device=self._context.device))
        return self._tables[-1]

    def set_buffer(self, number: int, region: Region) -> None:
        """Lets the kernels find the node's copies of a zero-copy buffer."""
        addresses = [region.addresses[member] for member in self._members]
        self._buffers[number].copy_(torch.tensor(addresses))

    def remask(self, cluster: Cluster, generation: int, epoch: int) -> None:
        """Starts again from `epoch`, without the masked ranks. No kernel may be running."""
        for tables, peers in zip(
            self._device_tables, self._peer_tables(cluster, generation), strict=True
        ):
            for name, rows in peers.tables.items():
                tables[name].copy_(torch.tensor(rows))
        region = self._region
        addresses = [
            region.address if member in cluster.masked else region.addresses[member]
            for member in self._members
        ]
        self._regions.copy_(torch.tensor(addresses))
        self.epochs.fill_((epoch + 2**63) % 2**64 - 2**63)
        self._first_failure.zero_()

    def stats(self) -> dict[str, Any]:
        counters, expert_rows, waited = self._split(self._totals.cpu())
        stats: dict[str, Any] = {"dispatch": {}, "combine": {}}
        for (call, name), total in zip(_COUNTERS, counters.tolist(), strict=True):
            stats[call][f"{name}_rows"] = total
        stats["expert_rows"] = expert_rows[: self._context.plan.shape.num_experts].tolist()
        stats["wait_seconds"] = [nanoseconds / 1e9 for nanoseconds in waited.tolist()]
        return stats

    def _split(self, totals: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return totals.split_with_sizes([len(_COUNTERS), self._ids, self._context.peers.size])

    def _comm_for(self, workspace: int, peers: PeerTables) -> DevComm:
        memory = self._context.plan.memory
        tables = {name: self.table(rows, torch.int32) for name, rows in peers.tables.items()}
        self._device_tables.append(tables)
        return replace(
            self._in_workspace((memory.normal, *memory.decode)[workspace], workspace),
            **peers.numbers,
            **{name: table.data_ptr() for name, table in tables.items()},
        )

    def _peer_tables(self, cluster: Cluster, generation: int) -> list[PeerTables]:
        """For each workspace."""
        plan, rank = self._context.plan, self._context.peers.rank
        decode = low_latency_tables(cluster, rank, generation)
        return [normal_tables(cluster, rank, generation), *[decode] * len(plan.memory.decode)]

    def _in_workspace(self, workspace: Workspace, number: int) -> DevComm:
        return replace(
            self._common,
            workspace=number,
            channel_tokens=workspace.channel_tokens,
            rings=workspace.rings,
            position_bits=((workspace.channel_tokens << self._common.rank_bits) + 1).bit_length(),
            epochs=self.epochs[number].data_ptr(),
            parity_bytes=workspace.parity_bytes,
            **asdict(workspace.notify),
            **{region.name: region.offset for region in workspace.regions},
        )
