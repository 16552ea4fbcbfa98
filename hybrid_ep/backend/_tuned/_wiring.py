"""Where a lane finds its peers: the parts of a `World` that follow from who forwards for whom."""

from typing import Any, NamedTuple

from hybrid_ep.plan import Cluster

_UNUSED_LINK = [0] * 6


class Wiring(NamedTuple):
    """By field. Captured graphs hold the `numbers`, so a mask changes only what is in `tables`."""

    numbers: dict[str, int]
    tables: dict[str, list[Any]]


def streamed_wiring(cluster: Cluster, rank: int, generation: int) -> Wiring:
    """Streams and rings are numbered densely, or if forwarders can change, by the rank they serve.

    Home then knows a node by its forwarder there.
    """
    node, nodes = cluster.node_of[rank], len(cluster.nodes)
    members, by_rank = cluster.nodes[node], cluster.maskable and nodes > 1

    def streams_of(forwarder: int) -> dict[int, int]:
        sources = cluster.sources(forwarder)
        return {source: source if by_rank else stream for stream, source in enumerate(sources)}

    def ring_of(home: int, node: int) -> int:
        return cluster.forwarder(home, node) if by_rank else node

    sources = [[rank - members.start, cluster.most_sources]] * cluster.ranks  # The empty mailbox.
    for member in cluster.live[node]:
        for source, mailbox in streams_of(member).items():
            sources[source] = [member - members.start, mailbox]
    streams = streams_of(rank)
    own, served = streams[rank], list(streams)

    home_links = []
    for other in _after(node, nodes):
        if cluster.live[other]:
            forwarder, ranks = cluster.forwarder(rank, other), cluster.nodes[other]
            near, far = ring_of(rank, other), streams_of(forwarder)[rank]
            home_links.append([forwarder, near, far, own, ranks.start, ranks.stop])
    forward_links = []
    for number in _after(served.index(rank), len(served)):
        source = served[number]
        stream, far = streams[source], ring_of(source, node)
        forward_links.append([source, stream, far, stream, members.start, members.stop])

    room = cluster.ranks if by_rank else len(streams)
    return Wiring(
        {"node": ring_of(rank, node), "own_mailbox": own, "streams": room, "own_stream": own},
        {
            "sources": sources,
            "node_of": [ring_of(rank, other) for other in cluster.node_of],
            "home_links": _padded(home_links, nodes - 1, _UNUSED_LINK),
            "forward_links": _padded(forward_links, room - 1, _UNUSED_LINK),
            "roster": _roster(cluster, generation, len(home_links), list(streams.values())),
        },
    )


def decode_wiring(cluster: Cluster, rank: int, generation: int) -> Wiring:
    """Every source has a mailbox on this rank itself, which forwards for nobody."""
    local, ranks = rank - cluster.nodes[cluster.node_of[rank]].start, cluster.ranks
    sources = [[local, ranks if source in cluster.masked else source] for source in range(ranks)]
    return Wiring(
        {"own_mailbox": rank, "streams": 1},
        {"sources": sources, "roster": _roster(cluster, generation, 0, [0])},
    )


def _roster(cluster: Cluster, generation: int, home_links: int, streams: list[int]) -> list[int]:
    """The words of a `Roster` (see csrc/core/roster.cuh)."""
    words = [generation, home_links, len(streams)]
    for rank, stream in enumerate(_padded(streams, cluster.ranks, 0)):
        words += [int(rank in cluster.masked), stream]
    return words


def _padded(rows: list[Any], length: int, filler: Any) -> list[Any]:
    return rows + [filler] * (length - len(rows))


def _after(own: int, count: int) -> list[int]:
    """All other numbers below `count`, from the next one round."""
    return [(own + step) % count for step in range(1, count)]
