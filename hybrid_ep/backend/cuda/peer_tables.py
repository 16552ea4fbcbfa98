"""The parts of a `DevComm` that follow from who forwards for whom."""

from dataclasses import astuple
from typing import Any, NamedTuple

from hybrid_ep.plan import Cluster
from hybrid_ep.plan.abi import ActiveRank, ActiveRanks, Link, Source
from hybrid_ep.plan.layout import empty_notify


class PeerTables(NamedTuple):
    """By field. Captured graphs hold the `numbers`, so a mask changes only what is in `tables`."""

    numbers: dict[str, int]
    tables: dict[str, list[int]]


def normal_tables(cluster: Cluster, rank: int, generation: int) -> PeerTables:
    """Streams and rings are numbered densely, or if forwarders can change, by the rank they serve.

    A source then knows a node by its forwarder there.
    """
    node, nodes = cluster.node_of[rank], len(cluster.nodes)
    members, by_rank = cluster.nodes[node], cluster.maskable and nodes > 1

    def streams_of(forwarder: int) -> dict[int, int]:
        sources = cluster.sources(forwarder)
        return {source: source if by_rank else stream for stream, source in enumerate(sources)}

    def ring_of(source: int, node: int) -> int:
        return cluster.forwarder(source, node) if by_rank else node

    sources = [Source(rank - members.start, 0, empty_notify(cluster))] * cluster.ranks
    for member in cluster.live[node]:
        via = member - members.start
        for source, segment in streams_of(member).items():
            sources[source] = Source(via, segment, source + by_rank * via * cluster.ranks)
    streams = streams_of(rank)
    own, served = streams[rank], list(streams)

    forwarder_links = []
    for other in _after(node, nodes):
        if cluster.live[other]:
            forwarder, ranks = cluster.forwarder(rank, other), cluster.nodes[other]
            local_ring, remote_ring = ring_of(rank, other), streams_of(forwarder)[rank]
            forwarder_links.append(
                Link(forwarder, local_ring, remote_ring, own, ranks.start, ranks.stop)
            )
    source_links = []
    for number in _after(served.index(rank), len(served)):
        source = served[number]
        stream, remote_ring = streams[source], ring_of(source, node)
        source_links.append(Link(source, stream, remote_ring, stream, members.start, members.stop))

    room = cluster.ranks if by_rank else len(streams)
    return PeerTables(
        {"node": ring_of(rank, node), "streams": room, "own_stream": own},
        {
            "sources": _words(sources),
            "node_of": [ring_of(rank, other) for other in cluster.node_of],
            "forwarder_links": _words(_padded(forwarder_links, nodes - 1, Link())),
            "source_links": _words(_padded(source_links, room - 1, Link())),
            "active_ranks": _active_ranks(
                cluster, generation, len(forwarder_links), list(streams.values())
            ),
        },
    )


def low_latency_tables(cluster: Cluster, rank: int, generation: int) -> PeerTables:
    """Every source has a segment on this rank itself, which forwards for nobody."""
    local, ranks = rank - cluster.nodes[cluster.node_of[rank]].start, cluster.ranks
    sources = [
        Source(local, source, ranks if source in cluster.masked else source)
        for source in range(ranks)
    ]
    return PeerTables(
        {"streams": 1},
        {
            "sources": _words(sources),
            "node_starts": [cluster.nodes[node].start for node in cluster.node_of],
            "active_ranks": _active_ranks(cluster, generation, 0, [0]),
        },
    )


def _active_ranks(
    cluster: Cluster, generation: int, forwarder_links: int, streams: list[int]
) -> list[int]:
    listed = enumerate(_padded(streams, cluster.ranks, 0))
    ranks = (ActiveRank(int(rank in cluster.masked), stream) for rank, stream in listed)
    return _words([ActiveRanks(generation, forwarder_links, len(streams)), *ranks])


def _words(structs: list[Any]) -> list[int]:
    return [word for struct in structs for word in astuple(struct)]


def _padded(rows: list[Any], length: int, filler: Any) -> list[Any]:
    return rows + [filler] * (length - len(rows))


def _after(own: int, count: int) -> list[int]:
    """All other numbers below `count`, from the next one round."""
    return [(own + step) % count for step in range(1, count)]
