"""The regions of a low-latency workspace, as csrc/low_latency/slots.cuh uses them."""

from hybrid_ep.plan.c_layout import round_up
from hybrid_ep.plan.cluster import Cluster
from hybrid_ep.plan.shape import Shape
from hybrid_ep.plan.tuning import Tuning
from hybrid_ep.plan.wire import WireFormat
from hybrid_ep.plan.workspace import LINE, WORD, Workspace, notify_sizes, pack, record_bytes


def low_latency_workspace(cluster: Cluster, shape: Shape, tuning: Tuning) -> Workspace:
    channels, ranks = tuning.decode_sms, cluster.ranks
    channel_tokens = -(-shape.decode_tokens // channels)
    head = round_up(record_bytes(shape), LINE)
    slot_bytes = head + round_up(WireFormat.widest(shape).nbytes, LINE)
    notify = notify_sizes(cluster, shape, channels, channel_tokens, head, slot_bytes)
    segment_bytes = channels * channel_tokens * slot_bytes
    # See `segment_of_slot` in csrc/low_latency/apart.cuh.
    more = 0 if cluster.maskable else max(0, shape.top_k - min(cluster.node_sizes))
    rails = len(cluster.nodes) > 1
    doubled = {
        "notify_flags": ranks * channels * WORD,
        "node_flags": max(cluster.node_sizes) * channels * WORD,
        "weight_flags": ranks * channels * WORD,
        "choices": channels * notify.choices_bytes,
        "notifies": (ranks + cluster.maskable) * notify.notify_bytes,
        "outgoing_notifies": rails * ranks * notify.notify_bytes,
        "values": ranks * channels * round_up(WORD * channel_tokens * shape.top_k, 16),
        "token_slots": (ranks + more) * segment_bytes,
        "send_buffer": rails * ranks * segment_bytes,
    }
    return Workspace(channels, channel_tokens, 0, notify, *pack(doubled, {}))
