"""The regions of a rank's buffer. Every rank has the same, and none ever moves."""

from dataclasses import dataclass, replace

from hybrid_ep.plan._cluster import Cluster
from hybrid_ep.plan._crew import Role
from hybrid_ep.plan._shape import Shape
from hybrid_ep.plan._tuning import Tuning

_ALIGNMENT = 256
_WORD = 8
_HEADING_BYTES = 32
_TIP_BYTES = 16


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Region:
    name: str
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Greeting:
    """Offsets in a greeting (see csrc/route/greeting.cuh), and its size."""

    ordinals: int
    counts: int
    nbytes: int


@dataclass(frozen=True)
class Lane:
    """The memory of calls that run one after another.

    A peer may write some regions one call early. Those have a second copy, `parity_bytes` further
    on, and calls alternate between the two. Where ranks can be masked, one more mailbox stays
    empty, and stands in for theirs.
    """

    channels: int
    channel_tokens: int
    mailboxes: int
    rings: int
    greeting: Greeting
    parity_bytes: int
    regions: tuple[Region, ...]
    start: int
    nbytes: int

    def moved_to(self, start: int) -> "Lane":
        shift = start - self.start
        regions = tuple(replace(region, offset=region.offset + shift) for region in self.regions)
        return replace(self, regions=regions, start=start)


@dataclass(frozen=True)
class Memory:
    """One lane for streamed calls, then one for each low-latency call that may be under way."""

    streamed: Lane
    decode: tuple[Lane, ...]

    @property
    def nbytes(self) -> int:
        return self.streamed.nbytes + sum(lane.nbytes for lane in self.decode)


def lay_out(cluster: Cluster, shape: Shape, tuning: Tuning) -> Memory:
    streamed = _streamed_lane(cluster, shape, tuning)
    if not shape.decode_tokens:
        return Memory(streamed, ())
    lane = _decode_lane(cluster, shape, tuning)
    # One lane more than `in_flight`, so that a blocking call can pass the started ones.
    starts = (streamed.nbytes + number * lane.nbytes for number in range(shape.in_flight + 1))
    return Memory(streamed, tuple(map(lane.moved_to, starts)))


def _streamed_lane(cluster: Cluster, shape: Shape, tuning: Tuning) -> Lane:
    channels = tuning.sms
    channel_tokens = max(1, -(-shape.max_tokens // channels))
    greeting = _greeting(cluster, shape, channel_tokens)
    nodes, node_size = len(cluster.nodes), max(cluster.node_sizes)
    mailboxes = cluster.most_sources
    rings = mailboxes if nodes > 1 else 0
    ring_rows = channels * tuning.chunk_tokens * tuning.rail_depth
    tokens = mailboxes * channels * channel_tokens
    tips, values, returns = tokens * shape.top_k, tokens * shape.top_k, min(rings, nodes)
    if cluster.maskable:
        # Every place has one writer, so a masked rank that still runs can spoil nothing.
        tips, values, returns = tokens * node_size, values * node_size, rings
    doubled = {
        "hello": node_size * channels * _WORD,
        "greeted": mailboxes * channels * _WORD,
        "greetings": (mailboxes + cluster.maskable) * channels * greeting.nbytes,
    }
    single = {
        "marks": (len(Role) - Role.STAGE) * channels * node_size * _WORD,
        "flags": 2 * rings * channels * tuning.rail_depth * _WORD,
        "tips": tips * _TIP_BYTES,
        "values": values * 4,
        "ring": channels * tuning.nvlink_depth * round_up(shape.row_bytes, 16),
        **_area(shape, "outbox", shape.max_tokens),
        **_area(shape, "inbox", rings * ring_rows),
        **_area(shape, "returns", returns * ring_rows),
    }
    return Lane(channels, channel_tokens, mailboxes, rings, greeting, *_pack(doubled, single))


def _decode_lane(cluster: Cluster, shape: Shape, tuning: Tuning) -> Lane:
    channels = tuning.decode_sms
    channel_tokens = -(-shape.decode_tokens // channels)
    greeting = _greeting(cluster, shape, channel_tokens)
    slots = cluster.ranks * channels * channel_tokens
    doubled = {
        "greeted": cluster.ranks * channels * _WORD,
        "greetings": (cluster.ranks + cluster.maskable) * channels * greeting.nbytes,
        "hello": max(cluster.node_sizes) * channels * _WORD,
        "weighed": cluster.ranks * channels * _WORD,
        "tips": slots * _TIP_BYTES,
        "values": cluster.ranks * channels * round_up(4 * channel_tokens * shape.top_k, 16),
        **_area(shape, "inbox", slots),
        **_area(shape, "outbox", slots if len(cluster.nodes) > 1 else 0),
    }
    return Lane(channels, channel_tokens, cluster.ranks, 0, greeting, *_pack(doubled, {}))


def _greeting(cluster: Cluster, shape: Shape, tokens: int) -> Greeting:
    ordinals = _HEADING_BYTES + tokens * round_up(shape.top_k, 8) * 2
    counts = ordinals + round_up(tokens * shape.top_k * 4, 16)
    seats = shape.num_experts + cluster.ranks
    return Greeting(ordinals, counts, round_up(counts + seats * 4, 128))


def _area(shape: Shape, name: str, rows: int) -> dict[str, int]:
    """Room for rows, and for the weights and scales that travel beside them."""
    note_bytes = round_up(4 * (shape.top_k + shape.scale_groups), 16)
    return {name: rows * round_up(shape.row_bytes, 16), f"{name}_notes": rows * note_bytes}


def _pack(
    doubled: dict[str, int], single: dict[str, int]
) -> tuple[int, tuple[Region, ...], int, int]:
    """A lane's `parity_bytes`, `regions`, `start` and `nbytes`."""
    parity_bytes = sum(round_up(nbytes, _ALIGNMENT) for nbytes in doubled.values())
    regions = []
    for sizes, offset in ((doubled, 0), (single, 2 * parity_bytes)):
        for name, nbytes in sizes.items():
            regions.append(Region(name, offset, nbytes))
            offset += round_up(nbytes, _ALIGNMENT)
    return parity_bytes, tuple(regions), 0, offset
