"""The regions of a rank's buffer. Every rank has the same, and none ever moves."""

from dataclasses import dataclass

from hybrid_ep.plan.abi import Partial, Role
from hybrid_ep.plan.c_layout import sizeof
from hybrid_ep.plan.cluster import Cluster
from hybrid_ep.plan.low_latency import low_latency_workspace
from hybrid_ep.plan.shape import Shape
from hybrid_ep.plan.tuning import Tuning
from hybrid_ep.plan.wire import WireFormat
from hybrid_ep.plan.workspace import WORD, Workspace, notify_sizes, pack, record_bytes


@dataclass(frozen=True)
class Memory:
    """One workspace for normal calls, then one for each low-latency call that may be under way."""

    normal: Workspace
    decode: tuple[Workspace, ...]

    @property
    def nbytes(self) -> int:
        return self.normal.nbytes + sum(workspace.nbytes for workspace in self.decode)


def lay_out(cluster: Cluster, shape: Shape, tuning: Tuning) -> Memory:
    normal = _normal_workspace(cluster, shape, tuning)
    if not shape.decode_tokens:
        return Memory(normal, ())
    workspace = low_latency_workspace(cluster, shape, tuning)
    # One workspace more than `in_flight`, so that a blocking call can pass the started ones.
    starts = (normal.nbytes + number * workspace.nbytes for number in range(shape.in_flight + 1))
    return Memory(normal, tuple(map(workspace.moved_to, starts)))


def empty_notify(cluster: Cluster) -> int:
    """The place, after all others, that stands in for a masked rank's notify in a normal call.

    Where forwarders can change, each has its own place for each source.
    """
    return cluster.ranks * (max(cluster.node_sizes) if _forwarders_change(cluster) else 1)


def _forwarders_change(cluster: Cluster) -> bool:
    return cluster.maskable and len(cluster.nodes) > 1


def _normal_workspace(cluster: Cluster, shape: Shape, tuning: Tuning) -> Workspace:
    channels = tuning.sms
    channel_tokens = max(1, -(-shape.max_tokens // channels))
    # Its slots hold only records: see `pulls_records` in csrc/notify/layout.cuh for the exception.
    slot_bytes = 0 if _forwarders_change(cluster) else record_bytes(shape)
    notify = notify_sizes(cluster, shape, channels, channel_tokens, slot_bytes, slot_bytes)
    nodes, node_size = len(cluster.nodes), max(cluster.node_sizes)
    segments = cluster.most_sources
    rings = segments if nodes > 1 else 0
    ring_rows = channels * tuning.chunk_tokens * tuning.rail_depth
    tokens = segments * channels * channel_tokens
    partials, return_buffer = tokens * shape.top_k, min(rings, nodes)
    if cluster.maskable:
        # Every place has one writer, so a masked rank that still runs can spoil nothing.
        partials, return_buffer = tokens * node_size, rings
    doubled = {
        "node_flags": node_size * channels * WORD,
        "notify_flags": segments * channels * WORD,
        "choices": segments * channels * notify.choices_bytes,
        "notifies": (empty_notify(cluster) + cluster.maskable) * notify.notify_bytes,
        "token_slots": cluster.ranks * channels * channel_tokens * slot_bytes,
    }
    workspaces = shape.in_flight + 2 if shape.decode_tokens else 1
    # Combine's ring runs on into the send buffer, which only dispatch needs. But a masked rank that
    # wakes up late could then spoil the rows of another call.
    lent_rows = 0 if cluster.maskable else shape.max_tokens
    single = {
        "link_clocks": 2 * WORD,
        "stalls": cluster.ranks * 2 * workspaces * WORD,
        "progress": (len(Role) - Role.STAGE) * channels * node_size * WORD,
        "flags": 2 * rings * channels * tuning.rail_depth * WORD,
        "partials": partials * sizeof(Partial),
        "values": tokens * node_size * shape.top_k * 4,
        "ring": max(0, channels * tuning.nvlink_depth - lent_rows) * WireFormat.widest(shape).pitch,
        **_area(shape, "send", shape.max_tokens),
        **_area(shape, "recv", rings * ring_rows),
        **_area(shape, "return", return_buffer * ring_rows),
    }
    return Workspace(channels, channel_tokens, rings, notify, *pack(doubled, single))


def _area(shape: Shape, side: str, rows: int) -> dict[str, int]:
    """Room for rows, and for the weights and scales that travel beside them."""
    wire = WireFormat.widest(shape)
    return {
        f"{side}_buffer": rows * wire.pitch,
        f"{side}_metadata": rows * wire.metadata_pitch,
    }
