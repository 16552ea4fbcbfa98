"""Which ranks share a node, and who forwards for whom."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Cluster:
    """A group's ranks, as consecutive runs that each share one NVLink domain."""

    node_sizes: tuple[int, ...]

    @cached_property
    def nodes(self) -> tuple[range, ...]:
        """The ranks of each node."""
        ranges, start = [], 0
        for size in self.node_sizes:
            ranges.append(range(start, start + size))
            start += size
        return tuple(ranges)

    @cached_property
    def node_of(self) -> tuple[int, ...]:
        """The node of each rank."""
        return tuple(node for node, ranks in enumerate(self.nodes) for _ in ranks)

    @property
    def ranks(self) -> int:
        return len(self.node_of)

    def forwarder(self, source: int, node: int) -> int:
        """The rank through which `source`'s tokens enter `node`: in its own node, itself."""
        local_index = source - self.nodes[self.node_of[source]].start
        return self.nodes[node][local_index % self.node_sizes[node]]

    def sources(self, forwarder: int) -> tuple[int, ...]:
        """The ranks whose tokens enter a node through `forwarder`, itself included, ascending."""
        node = self.node_of[forwarder]
        local_index = forwarder - self.nodes[node].start
        step = self.node_sizes[node]
        return tuple(source for ranks in self.nodes for source in ranks[local_index::step])

    @property
    def most_sources(self) -> int:
        """The length of the longest list that `sources` gives."""
        smallest = min(self.node_sizes)
        return sum(-(-size // smallest) for size in self.node_sizes)
