"""Makes a plan from a topology and a shape. Needs no GPU."""

import math

from hybrid_ep.plan import Cluster, Plan, Shape, Tuning
from hybrid_ep.topology import Topology

_DEFAULT_SMS = 16
_CHUNK_BYTES = 256 << 10
"""A rail message of this size costs the NIC little more than its bytes."""
_RING_BYTES = 128 << 20
"""Rings stay within this: on large clusters chunks shrink, and sums are pulled."""

# A ring must cover its link's round trip, and also what the warps at its two ends have in hand
# while their ranks drift apart. Across nodes the combine ring feeds a longer path, and doubles.
_PULLED_ROWS, _PUSHED_ROWS, _PUSHED_NARROW_ROWS = 128, 288, 512
_CHUNKS_IN_HAND = 8
_TOKENS_IN_HAND = 16
_SHORTEST_WINDOW = 24
"""With room for fewer batches of tokens, the ranks that push would wait for each other."""

_BATCH_BYTES, _MOST_BATCHED_SUMS = 16 << 10, 8
"""A warp takes as many narrow sums at once as make one wide one."""
_RANK_SUMS_PER_NODE_SUM = 4
"""A rank's sum has about a quarter of a node's operands."""
_RAIL_ROWS_PER_BATCHED_SUM, _MOST_BATCHED_RAIL_SUMS = 32, 4
"""Across nodes a sum has fewer operands, so even wide ones are batched if the rings have room."""
_MOST_READ_AHEAD_KIB = 112


def make_plan(topology: Topology, cluster: Cluster, shape: Shape, sms: int | None = None) -> Plan:
    """The plan for the part of `topology` that `cluster` covers. `sms` overrides the file's."""
    return Plan(cluster, shape, topology.links, _tune(topology, cluster, shape, sms))


def _tune(topology: Topology, cluster: Cluster, shape: Shape, sms: int | None) -> Tuning:
    kernels, links = topology.kernels, topology.links
    sms = sms or _chosen(kernels.sms, _DEFAULT_SMS)

    def rows_for(bandwidth: float, round_trip: float) -> int:
        """A channel's share of twice what a link carries while a credit goes round."""
        return math.ceil(2 * bandwidth * round_trip / (sms * shape.row_bytes))

    nvlink_trip = 2 * links.nvlink.latency
    rail_trip = 2 * links.rail.latency + nvlink_trip
    affordable = _RING_BYTES // (cluster.most_sources * sms * shape.row_bytes)
    chunk = _chosen(kernels.chunk_tokens, _chunk_tokens(shape, affordable))
    rail_chunks = max(2, math.ceil(rows_for(links.rail.bandwidth, rail_trip) / chunk))
    rail_depth = _chosen(
        kernels.rail_depth, max(2, min(max(_CHUNKS_IN_HAND, rail_chunks), affordable // chunk))
    )
    nvlink_rows = rows_for(links.nvlink.bandwidth, nvlink_trip)
    rails = len(cluster.nodes) > 1
    batch = max(1, min(_MOST_BATCHED_SUMS, _BATCH_BYTES // shape.row_bytes))
    rail_batch = min(_MOST_BATCHED_RAIL_SUMS, chunk * rail_depth // _RAIL_ROWS_PER_BATCHED_SUM)
    # Twice what the link holds, since a worker asks for nothing while it looks up its next rows.
    read_ahead = math.ceil(2 * links.nvlink.bandwidth * links.nvlink.latency / (sms << 10))
    nvlink_depth, window = _combine_ring(
        cluster, shape, sms, batch, nvlink_rows, kernels.nvlink_depth
    )
    scopes = kernels.release_scope
    return Tuning(
        sms=sms,
        decode_sms=_chosen(kernels.decode_sms, sms),
        chunk_tokens=chunk,
        rail_depth=rail_depth,
        nvlink_depth=nvlink_depth,
        stage_ahead=shape.max_tokens if rails else max(_TOKENS_IN_HAND * batch, nvlink_rows),
        read_ahead_kib=_chosen(kernels.read_ahead_kib, min(read_ahead, _MOST_READ_AHEAD_KIB)),
        sum_batch=max(batch, rail_batch) if rails else batch,
        rank_batch=batch * _RANK_SUMS_PER_NODE_SUM,
        push_window=window,
        push_places=_push_places(cluster, shape),
        bypass_scope=scopes.bypass,
        nvlink_scope=scopes.nvlink,
        rail_scope=scopes.rail,
    )


def _combine_ring(
    cluster: Cluster, shape: Shape, sms: int, batch: int, least_rows: int, setting: int | str
) -> tuple[int, int]:
    """A channel's rows for rank sums, and the window of tokens if that is enough to push them."""
    line = cluster.most_sources * _push_places(cluster, shape)
    enough = _SHORTEST_WINDOW * batch * line
    factor = batch * min(2, len(cluster.nodes))
    rows = max(enough, factor * (_PUSHED_ROWS if batch == 1 else _PUSHED_NARROW_ROWS))
    rows = min(rows, _RING_BYTES // (sms * shape.row_bytes))
    if rows < enough:
        rows = factor * _PULLED_ROWS
    depth = _chosen(setting, max(rows, least_rows))
    return depth, depth // line if depth >= enough else 0


def _push_places(cluster: Cluster, shape: Shape) -> int:
    """Under a mask each place needs one writer, so places cannot go by slot."""
    ranks = max(cluster.node_sizes)
    return ranks if cluster.maskable else min(ranks, shape.top_k)


def _chosen(setting: int | str, default: int) -> int:
    return setting if isinstance(setting, int) else default


def _chunk_tokens(shape: Shape, affordable_rows: int) -> int:
    tokens = max(1, min(32, _CHUNK_BYTES // shape.row_bytes, affordable_rows // 2))
    return 1 << tokens.bit_length() - 1
