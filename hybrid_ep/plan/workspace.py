"""What the layouts of normal and low-latency calls share."""

from dataclasses import dataclass, replace

from hybrid_ep.plan.abi import Header
from hybrid_ep.plan.c_layout import round_up, sizeof
from hybrid_ep.plan.cluster import Cluster
from hybrid_ep.plan.replicas import most_ids
from hybrid_ep.plan.shape import Shape
from hybrid_ep.plan.warps import MOVING

WORD = 8
LINE = 128
_ALIGNMENT = 256


@dataclass(frozen=True)
class Extent:
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class NotifySizes:
    """Where counts or rows begin in the parts of csrc/notify/layout.cuh, and each part's size."""

    choices_counts: int
    choices_bytes: int
    notify_counts: int
    notify_bytes: int
    slot_head: int
    slot_bytes: int


@dataclass(frozen=True)
class Workspace:
    """The memory of calls that run one after another.

    A peer may write some regions one call early. Those have a second copy, `parity_bytes` further
    on, and calls alternate between the two. Where ranks can be masked, one more notify stays
    empty, and stands in for theirs.
    """

    channels: int
    channel_tokens: int
    rings: int
    notify: NotifySizes
    parity_bytes: int
    regions: tuple[Extent, ...]
    start: int
    nbytes: int

    def offset_of(self, name: str) -> int:
        return next(region.offset for region in self.regions if region.name == name)

    def moved_to(self, start: int) -> "Workspace":
        shift = start - self.start
        regions = tuple(replace(region, offset=region.offset + shift) for region in self.regions)
        return replace(self, regions=regions, start=start)


def most_local_experts(ranks: int) -> int:
    """As many as the scan of csrc/notify/scan.cuh has room for in shared memory."""
    return (MOVING.scratch_words - 1) // (2 * ranks + 2) - 1


def record_bytes(shape: Shape) -> int:
    """A 16-bit bin and a 32-bit ordinal for each of a token's slots."""
    return round_up(2 * shape.top_k, 16) + round_up(4 * shape.top_k, 16)


def notify_sizes(
    cluster: Cluster, shape: Shape, channels: int, tokens: int, slot_head: int, slot_bytes: int
) -> NotifySizes:
    """For channels of `tokens`, under any placement, with spare slots or without."""
    ids = most_ids(shape.num_experts, cluster.ranks)
    choices_counts = sizeof(Header) + tokens * record_bytes(shape)
    choices_bytes = round_up(choices_counts + 4 * (ids + cluster.ranks), LINE)
    counts = round_up(channels * (sizeof(Header) + round_up(tokens, 32) // 8), 16)
    bins = min(ids, most_local_experts(cluster.ranks)) + 1
    nbytes = round_up(counts + 4 * channels * bins, LINE)
    return NotifySizes(choices_counts, choices_bytes, counts, nbytes, slot_head, slot_bytes)


def pack(
    doubled: dict[str, int], single: dict[str, int]
) -> tuple[int, tuple[Extent, ...], int, int]:
    """A workspace's `parity_bytes`, `regions`, `start` and `nbytes`."""
    parity_bytes = sum(round_up(nbytes, _ALIGNMENT) for nbytes in doubled.values())
    regions = []
    for sizes, offset in ((doubled, 0), (single, 2 * parity_bytes)):
        for name, nbytes in sizes.items():
            regions.append(Extent(name, offset, nbytes))
            offset += round_up(nbytes, _ALIGNMENT)
    return parity_bytes, tuple(regions), 0, offset
