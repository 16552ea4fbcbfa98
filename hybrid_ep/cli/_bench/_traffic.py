"""The bytes that a case must move, counted from its routing: in memory, and on each link."""

from dataclasses import dataclass

import torch

from hybrid_ep.cli._bench._cases import Case
from hybrid_ep.cli._bench._inputs import Inputs
from hybrid_ep.plan import SCALE_GROUP, Cluster
from hybrid_ep.topology import Topology


@dataclass(frozen=True)
class Traffic:
    """`memory_bytes` sums reads and writes over all ranks, with no cache hits.

    `link_bytes` is, for each kind of link, that of the busiest rank in its busier direction.
    `link_seconds` estimates the time on the topology's links, which work at the same time.
    """

    memory_bytes: int
    link_bytes: dict[str, int]
    link_seconds: float


def count(case: Case, inputs: Inputs, cluster: Cluster, topology: Topology) -> Traffic:
    hops = _Hops(case, inputs, cluster)
    wide = 2 * case.work.hidden
    fp8 = case.work.hidden + 4 * -(-case.work.hidden // SCALE_GROUP)
    sent = fp8 if case.fp8 or case.low_latency else wide
    legs = []
    if case.operation != "combine":
        legs.append((sent, hops.dispatch_bytes(fp8 if case.fp8 else wide, sent)))
    if case.operation != "dispatch":
        legs.append((wide, hops.combine_rows() * wide))
    links = dict(topology.links)
    latency = sum(links[name].latency for name, rows in hops.busiest.items() if rows)
    row_seconds = max(rows / links[name].bandwidth for name, rows in hops.busiest.items())
    row_bytes = sum(size for size, _ in legs)
    return Traffic(
        sum(moved for _, moved in legs),
        {name: rows * row_bytes for name, rows in hops.busiest.items()},
        len(legs) * latency + row_bytes * row_seconds,
    )


class _Hops:
    """Rows of all ranks, by the step that they take. Combine retraces dispatch's links."""

    def __init__(self, case: Case, inputs: Inputs, cluster: Cluster) -> None:
        self.case = case
        ranks = torch.arange(cluster.ranks)
        node_of = torch.tensor(cluster.node_of)
        owners = inputs.all_owners.cpu().view(cluster.ranks, case.work.tokens, -1)
        self.tokens = cluster.ranks * case.work.tokens
        self.rows = self.visits = self.buffered = 0
        load = {name: torch.zeros(2, cluster.ranks, dtype=torch.int64) for name in _LINKS}

        def send(link: str, senders: torch.Tensor, to: torch.Tensor, rows: torch.Tensor) -> None:
            rows = rows * (senders != to)
            load[link][0].index_add_(0, senders, rows)
            load[link][1].index_add_(0, to, rows)

        for source, theirs in enumerate(owners):
            rows = _tally(theirs, cluster.ranks)
            rows = rows.clamp(max=1) if case.layout == "plain" else rows
            visits = (rows > 0).sum(0)
            home = torch.full_like(ranks, source)
            if case.low_latency:
                senders, near = home, node_of == node_of[source]
                send("nvlink", home, ranks, visits * near)
                send("rail", home, ranks, visits * ~near)
            else:
                nodes = range(len(cluster.nodes))
                forwarders = torch.tensor([cluster.forwarder(source, node) for node in nodes])
                entries = _tally(torch.where(theirs < 0, -1, node_of[theirs]), len(nodes)) > 0
                senders = forwarders[node_of]
                send("rail", home[: len(nodes)], forwarders, entries.sum(0))
                send("nvlink", senders, ranks, visits)
            self.rows += int(rows.sum())
            self.visits += int(visits.sum())
            # A zero-copy row that needs no summing is read where its expert wrote it.
            self.buffered += int((rows > int(case.zero_copy)).sum(0)[senders != ranks].sum())
        self.crossings = 0 if case.low_latency else int(load["rail"][0].sum())
        self.busiest = {name: int(rows.max()) for name, rows in load.items()}

    def dispatch_bytes(self, given: int, sent: int) -> int:
        """Decode pushes a row to each rank. Otherwise it is staged once, and each rank pulls it."""
        staged = self.visits if self.case.low_latency else self.tokens
        return self.tokens * given + (staged + 2 * self.crossings + self.visits + self.rows) * sent

    def combine_rows(self) -> int:
        """Each partial sum that leaves its rank is written and read, on a rail at both ends."""
        return self.rows + 2 * self.buffered + 4 * self.crossings + self.tokens


_LINKS = ("nvlink", "rail")


def _tally(places: torch.Tensor, size: int) -> torch.Tensor:
    """How often each token, a row of `places`, names each place. -1 names none."""
    counts = torch.zeros(len(places), size + 1, dtype=torch.int64)
    return counts.scatter_add_(1, places + 1, torch.ones_like(places))[:, 1:]
