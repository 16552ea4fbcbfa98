"""What the kernels take: these mirror csrc/core/abi.cuh, which explains each field."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import NamedTuple

from hybrid_ep.backend._skips import Excuse

GREET, COUNT, MOVE, WEIGH = 1, 2, 4, 8
WHOLE_CALL = GREET | MOVE
LAYOUTS = {"grouped": 0, "plain": 1, "batched": 2}
CAST, ROUND_SCALE, PACK_SCALES = 1, 2, 4
REFUSED = Excuse.REFUSED % 2**64
SHARED_BYTES = 227 << 10
MAX_NODE_SIZE = 256
SCRATCH_WORDS = 53760


class World(NamedTuple):
    rank: int = 0
    ranks: int = 0
    node: int = 0
    nodes: int = 0
    first_rank: int = 0
    node_size: int = 0
    hidden: int = 0
    experts: int = 0
    top_k: int = 0
    channel_tokens: int = 0
    own_mailbox: int = 0
    streams: int = 0
    own_stream: int = 0
    rings: int = 0
    chunk_tokens: int = 0
    rail_depth: int = 0
    nvlink_depth: int = 0
    stage_ahead: int = 0
    rank_bits: int = 0
    position_bits: int = 0
    timeout_ns: int = 0
    region: int = 0
    regions: int = 0
    buffers: int = 0
    sources: int = 0
    node_of: int = 0
    home_links: int = 0
    forward_links: int = 0
    roster: int = 0
    rail_state: int = 0
    epochs: int = 0
    first_failure: int = 0
    counters: int = 0
    expert_rows: int = 0
    waited_ns: int = 0
    report: int = 0
    said: int = 0
    host_counts: int = 0
    parity_bytes: int = 0
    hello: int = 0
    greeted: int = 0
    weighed: int = 0
    greetings: int = 0
    outbox: int = 0
    outbox_notes: int = 0
    inbox: int = 0
    inbox_notes: int = 0
    returns: int = 0
    returns_notes: int = 0
    marks: int = 0
    flags: int = 0
    ring: int = 0
    tips: int = 0
    values: int = 0
    greeting_ordinals: int = 0
    greeting_counts: int = 0
    greeting_bytes: int = 0


@dataclass(slots=True)
class Call:
    phases: int = 0
    signature: int = 0
    ticket: int = 0
    crew: int = 0
    tokens: int = 0
    run_tokens: int = 0
    lead: int = 0
    lends: int = 0
    route: int = 0
    entries: int = 0
    layout: int = 0
    local_experts: int = 0
    rows: int = 0
    slab_rows: int = 0
    x: int = 0
    x_stride: int = 0
    out: int = 0
    item_bytes: int = 0
    pitch: int = 0
    note_pitch: int = 0
    weights: int = 0
    weights_out: int = 0
    routes: int = 0
    ids: int = 0
    id_bytes: int = 0
    align: int = 0
    drop: int = 0
    placement: int = 0
    summary: int = 0
    topk_ids: int = 0
    fp8: int = 0
    scale_words: int = 0
    scales: int = 0
    scale_row_stride: int = 0
    scale_column_stride: int = 0
    scales_out: int = 0
    out_slab_stride: int = 0
    out_row_stride: int = 0
    out_column_stride: int = 0
    values: int = 0
    bias: int = 0


CALL_FIELDS = tuple(field.name for field in fields(Call))
words_of = attrgetter(*CALL_FIELDS)
