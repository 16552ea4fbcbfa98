"""The project's one count of what a dispatch and its combine move, on each link and each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from hybrid_ep.analysis.demand import Demand
from hybrid_ep.plan import Cluster, Format, Placement, Plan, WireFormat
from hybrid_ep.plan.abi import Header
from hybrid_ep.plan.c_layout import sizeof
from hybrid_ep.plan.workspace import record_bytes

Call = Literal["dispatch", "combine"]
CALLS: tuple[Call, ...] = ("dispatch", "combine")
LINKS = ("nvlink", "rail")


@dataclass(frozen=True)
class Mode:
    """The options of a call that change what it moves.

    Dispatch is given rows in its `format`, unless it is to `cast` them. `fp8_sums` is for combine.
    """

    layout: Literal["grouped", "plain"] = "grouped"
    low_latency: bool = False
    format: Format | None = None
    cast: bool = False
    zero_copy: bool = False
    fp8_sums: bool = False


class Flow(NamedTuple):
    """By rank: what leaves it on a kind of link, and what reaches it."""

    sent: np.ndarray
    received: np.ndarray

    @property
    def busiest(self) -> float:
        return float(max(self.sent.max(), self.received.max()))


class Work(NamedTuple):
    """By rank: the bytes that its SMs load and store, and those that its NIC reads and writes."""

    loaded: np.ndarray
    stored: np.ndarray
    by_nic: np.ndarray


class Traffic:
    """`demands` has an item for each rank. Rows are those that `Executor.stats` counts."""

    def __init__(
        self, plan: Plan, placement: Placement, demands: Sequence[Demand], mode: Mode
    ) -> None:
        self.plan, self.mode, self._placement = plan, mode, placement
        cluster = plan.cluster
        self._node_of = np.array(cluster.node_of)
        self.tokens = np.array([demand.tokens for demand in demands])
        self.expert_rows, self._visits = np.zeros((2, cluster.ranks))
        # Sums that a rank writes for another to read, by writer and by reader.
        self._sums = _no_flow(cluster)
        self._rows = {link: _no_flow(cluster) for link in LINKS}
        self._notify = {call: {link: _no_flow(cluster) for link in LINKS} for call in CALLS}
        self._forwarders = np.empty((cluster.ranks, len(cluster.nodes)), dtype=np.int64)
        for rank, node in enumerate(cluster.node_of):
            self._forwarders[cluster.sources(rank), node] = rank
        self._reads_in_place = mode.zero_copy and not self._has_fp8_sums("nvlink")
        self._prepare_notify()
        for source, demand in enumerate(demands):
            self._add(source, demand)

    def rows(self, call: Call, link: str) -> Flow:
        """Combine retraces dispatch's links."""
        flow = self._rows[link]
        return flow if call == "dispatch" else Flow(flow.received, flow.sent)

    def row_bytes(self, call: Call, link: str = "rail") -> int:
        shape = self.plan.shape
        if call == "dispatch":
            return WireFormat.of(shape, format=self.mode.format).nbytes
        return (WireFormat.of_fp8_sums if self._has_fp8_sums(link) else WireFormat.of)(shape).nbytes

    def notify_bytes(self, call: Call, link: str) -> Flow:
        """A dispatch's notify messages hold ids and counts. A combine's only name the call."""
        return self._notify[call][link]

    def link_bytes(self, call: Call, link: str) -> Flow:
        """Rows and notify messages together."""
        both = zip(self.rows(call, link), self.notify_bytes(call, link), strict=True)
        return Flow(*(rows * self.row_bytes(call, link) + notify for rows, notify in both))

    def work(self, call: Call) -> Work:
        """With no cache hits. The NIC's share of a low-latency call is left out."""
        size, tokens, rows = self.row_bytes(call), self.tokens, self.expert_rows
        rail = _no_flow(self.plan.cluster) if self.mode.low_latency else self.rows(call, "rail")
        by_nic = (rail.sent + rail.received) * size
        if call == "combine":
            whole, near = WireFormat.of(self.plan.shape).nbytes, self.row_bytes(call, "nvlink")
            loaded = rows * whole + self._sums.received * near + rail.received * size
            return Work(loaded, tokens * whole + self._sums.sent * near + rail.sent * size, by_nic)
        given = self.plan.shape.row_bytes if self.mode.cast else size
        # A row is staged once, and each rank pulls it.
        return Work(tokens * given + self._visits * size, (tokens + rows) * size, by_nic)

    @property
    def has_forwarders(self) -> bool:
        return self.plan.has_forwarders(self.mode.low_latency)

    @property
    def summed_rows(self) -> np.ndarray:
        """The rows that each rank's SMs load in a combine."""
        by_rail = 0 if self.mode.low_latency else self.rows("combine", "rail").received
        rows: np.ndarray = self.expert_rows + self._sums.received + by_rail
        return rows

    def memory_bytes(self, call: Call) -> float:
        """Reads plus writes, over all ranks."""
        return float(sum(part.sum() for part in self.work(call)))

    def _has_fp8_sums(self, link: str) -> bool:
        """They cross only the last link before their source."""
        return self.mode.fp8_sums and (link == "rail" or not self.has_forwarders)

    def _add(self, source: int, demand: Demand) -> None:
        plain, ranks = self.mode.layout == "plain", np.arange(len(self._node_of))
        hops: dict[str, tuple[Any, ...]]
        if self.mode.low_latency:
            senders, near = np.full_like(ranks, source), self._node_of == self._node_of[source]
            hops = {
                "nvlink": (senders[near], ranks[near], near, demand.visits),
                "rail": (senders[~near], ranks[~near], ~near, demand.visits),
            }
        else:
            forwarders = self._forwarders[source]
            senders = forwarders[self._node_of]
            hops = {
                "nvlink": (senders, ranks, ..., demand.visits),
                "rail": (np.full_like(forwarders, source), forwarders, ..., demand.entries),
            }
        for link, (begin, end, used, rows) in hops.items():
            _send(self._rows[link], begin, end, rows[used])
            _send(self._notify["dispatch"][link], begin, end, self._routes(link, demand)[used])
            _send(self._notify["combine"][link], begin, end, self._headers)

        self.expert_rows += demand.visits if plain else demand.rows
        self._visits += demand.visits
        # A zero-copy row that needs no summing is read where its expert wrote it.
        in_place = (demand.visits if plain else demand.lone) * self._reads_in_place
        _send(self._sums, ranks, senders, demand.visits - in_place)

    def _prepare_notify(self) -> None:
        """The bytes of counts that each rank needs, or each node, are whole 16-byte units."""
        plan = self.plan
        self._channels = plan.tuning.decode_sms if self.mode.low_latency else plan.sms
        self._headers = self._channels * sizeof(Header)
        ends = 4 * np.cumsum([0, *(len(experts) + 1 for experts in self._placement.experts)])
        node_ends = ends[[0, *(node.stop for node in plan.cluster.nodes)]]
        self._rank_counts, self._node_counts = (
            self._channels * (-(-at[1:] // 16) - at[:-1] // 16) * 16 for at in (ends, node_ends)
        )

    def _routes(self, link: str, demand: Demand) -> np.ndarray:
        """The bytes of one source's notify messages, to each of the link's far ends."""
        record = record_bytes(self.plan.shape)
        if link == "rail" and not self.mode.low_latency:
            return self._headers + demand.tokens * record + self._node_counts
        # A rank gets a bit for each token, and the records of those that chose it.
        return self._headers + demand.tokens / 8 + demand.visits * record + self._rank_counts


def _no_flow(cluster: Cluster) -> Flow:
    return Flow(*np.zeros((2, cluster.ranks)))


def _send(
    flow: Flow, senders: np.ndarray, receivers: np.ndarray, amounts: np.ndarray | int
) -> None:
    """What a rank sends to itself crosses no link."""
    amounts = amounts * (senders != receivers)
    for total, ranks in zip(flow, (senders, receivers), strict=True):
        total += np.bincount(ranks, amounts, len(total))
