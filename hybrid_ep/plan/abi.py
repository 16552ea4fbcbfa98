"""The one table of what Python and CUDA share: constants, enums and structs.

`make generated` writes it to csrc/common/abi_table.cuh, with assertions of each struct's layout.
"""

from dataclasses import dataclass, fields
from enum import IntEnum, auto
from operator import attrgetter
from typing import ClassVar

from hybrid_ep.plan.c_layout import c

SHARED_BYTES = 227 << 10
MAX_NODE_SIZE = 256
MAX_TOP_K = 64
SCALE_GROUP = 128
"""Channels that share one FP8 scale. A row's last group may be shorter."""
MXFP8_BLOCK, NVFP4_BLOCK = 32, 16
SWIZZLE_ROWS = 128
"""Swizzled scales lie in tiles of this many rows and four columns."""
ROLE_BITS, WARP_BITS, CHANNEL_SHIFT = 4, 5, 16
"""A word of a warp map holds the role, the group's first warp, the worker and the channel."""
PERMUTE_THREADS = 256

CONSTANTS = (
    "SHARED_BYTES",
    "MAX_NODE_SIZE",
    "MAX_TOP_K",
    "SCALE_GROUP",
    "MXFP8_BLOCK",
    "NVFP4_BLOCK",
    "SWIZZLE_ROWS",
    "ROLE_BITS",
    "WARP_BITS",
    "CHANNEL_SHIFT",
    "PERMUTE_THREADS",
)


class Phase(IntEnum):
    """The parts of a call that one launch runs, as bits."""

    NOTIFY = 1
    COUNT = 2
    MOVE = 4
    WEIGH = 8
    SUM_SLOTS = 16


class Layout(IntEnum):
    """Of a dispatch's output."""

    GROUPED = 0
    PLAIN = auto()
    BATCHED = auto()


class Fp8Flag(IntEnum):
    """What a dispatch does to quantized rows and their scales, as bits."""

    CAST = 1
    ROUND_SCALE = 2
    PACK_SCALES = 4
    NVFP4 = 8
    SWIZZLE = 16


class SkipReason(IntEnum):
    """What a rank sends in place of its call's signature when it cannot take part."""

    REFUSED = -1
    BAD_ID = -2
    OVERFLOWED = -3
    STALE = -4
    BAD_SCALE = -5


class Role(IntEnum):
    """What a warp group does. Roles from `stage` on have progress counters."""

    IDLE = 0
    SIGNAL = auto()
    SEND = auto()
    CREDIT = auto()
    STAGE = auto()
    RDMA_RECEIVE = auto()
    RECEIVE = auto()
    RANK_SUM = auto()
    NODE_SUM = auto()
    SOURCE_SUM = auto()


class Step(IntEnum):
    """What a kernel was doing when a wait failed."""

    NOTIFY = 0
    STAGE = auto()
    RAIL = auto()
    FORWARD = auto()
    RECEIVE = auto()
    RANK_SUM = auto()
    NODE_SUM = auto()
    SOURCE_SUM = auto()
    DRAIN = auto()


class Fault(IntEnum):
    """What went wrong."""

    NONE = 0
    TIMEOUT = auto()
    TRANSPORT = auto()
    SKIPPED = auto()
    OVERFLOW = auto()


PLAIN_ENUMS = {Phase: "int", Layout: "int", Fp8Flag: "int", SkipReason: "u64"}
SCOPED_ENUMS = {Role: "int", Step: "u64", Fault: "u64"}

# Plain integers, for the host's hot path.
NOTIFY, COUNT, MOVE, WEIGH, SUM_SLOTS = map(int, Phase)
WHOLE_CALL = NOTIFY | MOVE
LAYOUTS = {layout.name.lower(): int(layout) for layout in Layout}
CAST, ROUND_SCALE, PACK_SCALES, NVFP4, SWIZZLE = map(int, Fp8Flag)
REFUSED = SkipReason.REFUSED % 2**64


@dataclass
class FaultRecord:
    """Pinned host memory. The kernel writes `fault` last, and the host clears it."""

    fault: int = c("u64")
    step: int = c("u64")
    peer: int = c("u64")
    detail: int = c("u64")
    extra: int = c("u64")


@dataclass
class AbortFlag:
    """Pinned host memory, which every wait polls."""

    abort: int = c("u64", "Set by the host, or with `fatal`. Ends every wait, for good.")
    fatal: FaultRecord = c(FaultRecord)


@dataclass
class Report:
    """Pinned host memory, which kernels write."""

    abort_flag: AbortFlag = c(AbortFlag)
    fault: FaultRecord = c(FaultRecord, "One that leaves the executor usable.")
    call_id: int = c("u64", "Written last: the counts below belong to this call.")
    skipped: int = c("u64")
    rows: int = c("u64")
    entries: int = c("u64")


@dataclass
class Counters:
    """Rows that reached this rank, by call and link, and rows that it dropped."""

    dispatch_nvlink: int = c("u64")
    dispatch_rail: int = c("u64")
    dispatch_dropped: int = c("u64")
    combine_nvlink: int = c("u64")
    combine_rail: int = c("u64")


@dataclass
class Epochs:
    """A channel's count of calls. The two lie together, so that a kernel opens with one trip."""

    latest: int = c("u64")
    passing: int = c("u64", "The call that would pass a started one in its workspace.")


@dataclass
class Source:
    """Where this rank finds a source's rows: in which segment of which node rank."""

    via: int = c("int")
    segment: int = c("int")
    notify: int = c("int", "The place of its notify on this rank. Without masks, its rank.")


@dataclass
class Link:
    """One end of a rail. It carries the tokens of `stream` that chose one of a range of ranks."""

    peer: int = c("int")
    local_ring: int = c("int", "Numbers its ring and flags at this end.")
    remote_ring: int = c("int", "And at the peer's.")
    stream: int = c("int")
    first_rank: int = c("int")
    end_rank: int = c("int")


@dataclass
class ActiveRanks:
    """Who takes part under a mask. An `ActiveRank` for each rank follows it."""

    generation: int = c("u32", "How often the mask has been set.")
    forwarder_links: int = c("int")
    streams: int = c("int")


@dataclass
class ActiveRank:
    """The first `ActiveRanks::streams` of these also list the streams in use, ascending."""

    masked: int = c("int")
    stream: int = c("int")


@dataclass
class Header:
    """The start of a notify."""

    ALIGNMENT: ClassVar = 16
    signature: int = c("u64", "The call's, or a `SkipReason`.")
    first_token: int = c("int")
    tokens: int = c("int")
    zero_copy: int = c("int")
    bad_token: int = c("int")
    detail: int = c("u64", "The bad id, or else the call id.")


@dataclass
class Partial:
    """What a rank tells the reader of its partial sum for a token: where to find it."""

    ALIGNMENT: ClassVar = 16
    place: int = c("u32", "A `Place`.")
    weight: int = c("u32", "Or its slot, if the reader has the weights.")
    offset: int = c("i64", "What it counts from depends on the place.")


@dataclass
class Channel:
    """A channel's part of a route."""

    ALIGNMENT: ClassVar = 16
    first_entry: int = c("int")
    entries: int = c("int")
    longest: int = c("int", "The most tokens that any stream has in it.")
    overflowed: int = c("u32", "Rows were lost that the caller did not allow to drop.", bits=1)
    generation: int = c("u32", "Of the mask under which it was made.", bits=31)


@dataclass
class Entry:
    """A token that came to this rank. Its `top_k` targets follow it."""

    ALIGNMENT: ClassVar = 16
    position: int = c("u32")
    token: int = c("int", "On its source.")
    via: int = c("u16")
    segment: int = c("u16")
    plain_row: int = c("int")


@dataclass
class Gap:
    """Rows of the output that hold no token."""

    begin: int = c("int")
    end: int = c("int")


@dataclass(frozen=True)
class DevComm:
    """The same for every call in one workspace."""

    WORDS: ClassVar = True
    rank: int = c("int")
    ranks: int = c("int")
    node: int = c("int")
    nodes: int = c("int")
    first_rank: int = c("int")
    node_size: int = c("int")
    hidden: int = c("int")
    top_k: int = c("int")
    channel_tokens: int = c("int", "A channel's capacity.")
    streams: int = c("int", "The sources that this rank forwards for, itself included.")
    own_stream: int = c("int")
    rings: int = c("int", "The most rail rings that any rank has on one side.")
    chunk_tokens: int = c("int")
    rail_depth: int = c("int")
    nvlink_depth: int = c("int")
    stage_ahead: int = c("int")
    read_ahead: int = c("int", "Bytes that an SM should have on request from its peers.")
    smallest_node: int = c("int", "The fewest ranks that a node has.")
    push_window: int = c("int", "Tokens in a ring of pushed sums, or 0 if sums are pulled.")
    push_places: int = c("int", "That ring's places for one token.")
    sum_batch: int = c("int", "The most of a node's sums that a worker takes at once.")
    rank_batch: int = c("int", "And of a rank's.")
    workspace: int = c("int", "Its number. The normal one is the first.")
    workspaces: int = c("int")
    most_channels: int = c("int", "Of any workspace.")
    rank_bits: int = c("int")
    position_bits: int = c("int")
    timeout_ns: int = c("u64")
    link_read_ns: int = c("int", "This and the next two are for the link model.")
    link_ns_per_mib: int = c("int")
    link_clocks: int = c("i64", "In every rank's region: when its port is free, in and out.")

    region: int = c("char*")
    regions: int = c("char* const*", "[node_size]")
    buffers: int = c("char* const*", "[number][node_size]: zero-copy buffers. Number 0 is null.")
    sources: int = c("const Source*", "[ranks]")
    node_of: int = c("const int*", "[ranks]")
    node_starts: int = c("const int*", "[ranks]: the first rank of each one's node.")
    forwarder_links: int = c("const Link*", "[nodes - 1], to this rank's forwarders.")
    source_links: int = c("const Link*", "[streams - 1], to the sources that it forwards for.")
    active_ranks: int = c("const ActiveRanks*")
    transport_state: int = c("const void*")
    epochs: int = c("Epochs*", "[most_channels]. The next workspace's follow.")
    first_failure: int = c("u64*")
    counters: int = c("Counters*")
    expert_rows: int = c("u64*", "[experts]")
    waited_ns: int = c("u64*", "[ranks]")
    report: int = c("Report*")
    signatures: int = c("u64*", "Host memory, [ranks]: each rank's, in a call that was skipped.")
    host_counts: int = c("u64*", "Host memory, [experts].")

    parity_bytes: int = c("i64", "plan/layout.py says which regions move by this in odd calls.")
    node_flags: int = c("i64", "From here on, offsets in every rank's region.")
    stalls: int = c("i64", "One for all workspaces.")
    notify_flags: int = c("i64")
    weight_flags: int = c("i64")
    choices: int = c("i64")
    notifies: int = c("i64")
    outgoing_notifies: int = c("i64")
    token_slots: int = c("i64")
    send_buffer: int = c("i64")
    send_metadata: int = c("i64")
    recv_buffer: int = c("i64")
    recv_metadata: int = c("i64")
    return_buffer: int = c("i64")
    return_metadata: int = c("i64")
    progress: int = c("i64")
    flags: int = c("i64")
    ring: int = c("i64")
    partials: int = c("i64")
    values: int = c("i64")

    choices_counts: int = c("int", "From here on, the `NotifySizes` of plan/workspace.py.")
    choices_bytes: int = c("int")
    notify_counts: int = c("int")
    notify_bytes: int = c("int")
    slot_head: int = c("int")
    slot_bytes: int = c("int")


@dataclass(slots=True)
class KernelArgs:
    """What differs from launch to launch."""

    WORDS: ClassVar = True
    phases: int = c("int")
    signature: int = c("u64")
    call_id: int = c("u64", "The host's number for the call, in each of its launches.")
    warp_map: int = c("const u32*", "[block][warp]")
    tokens: int = c("int", "On this rank.")
    run_tokens: int = c("int", "In each channel but the last ones.")
    prestaged: int = c("int", "A channel's tokens that are staged while the host awaits counts.")
    zero_copy: int = c("int", "The number of the buffer that holds `x`, if peers may read it.")

    route: int = c("int*")
    entries: int = c("int*")
    layout: int = c("int")
    local_experts: int = c("int")
    rows: int = c("int", "In the output.")
    slab_rows: int = c("int", "In each expert's part of a batched one.")

    x: int = c("const char*")
    x_stride: int = c("i64")
    out: int = c("char*")
    item_bytes: int = c("int", "This and the two pitches are those of the `WireFormat`.")
    pitch: int = c("int", "No rows travel if it is 0.")
    metadata_pitch: int = c("int")
    weights: int = c("const float*")
    weights_out: int = c("float*")

    routes: int = c("int", "Whether a dispatch works out a new routing, from the next fields.")
    ids: int = c("const void*")
    id_bytes: int = c("int")
    align: int = c("int")
    drop: int = c("int")
    placement: int = c("const u32*")
    experts: int = c("int", "The placement's ids: those of the experts, then of any spare slots.")
    summary: int = c("int*", "rows_needed, counts, offsets.")

    summary_out: int = c("int*", "The caller's copy of `summary`, along a handle too.")
    topk_ids: int = c("i64*")
    zero_unused: int = c("int", "Whether unused rows are zeroed, as padding always is.")

    fp8: int = c("int", "`Fp8Flag`s.")
    scale_words: int = c("int")
    global_scale: int = c("const float*")
    scales: int = c("const u32*")
    scale_row_stride: int = c("i64")
    scale_column_stride: int = c("i64")
    scales_out: int = c("u32*")
    out_slab_stride: int = c("i64", "This and the next two are the strides of `scales_out`.")
    out_row_stride: int = c("i64")
    out_column_stride: int = c("i64")

    values: int = c("const float*", "One for each weight of the dispatch, to go to its source.")
    bias: int = c("const char*")


@dataclass(slots=True)
class SortArgs:
    """Of permute's kernels that order the entries."""

    WORDS: ClassVar = True
    ids: int = c("const i64*")
    entries: int = c("i64")
    experts: int = c("i64")
    segments: int = c("i64")
    align: int = c("i64")
    rows: int = c("i64", "The output's, or the most that it could have.")
    report_overflow: int = c("i64")
    table: int = c("int*", "[experts, segments], zeroed: counts, then first ordinals.")
    counts: int = c("int*", "[experts]")
    offsets: int = c("int*", "[experts + 1]")
    rows_needed: int = c("int*")
    row_of: int = c("int*", "[entries], -1 for none.")
    entry_of: int = c("i64*", "[rows], filled with `entries`, which stands for none.")


@dataclass(slots=True)
class SpreadArgs:
    """Of permute's copy of the rows."""

    WORDS: ClassVar = True
    x: int = c("const char*")
    x_stride: int = c("i64", "In bytes.")
    out: int = c("char*")
    row_bytes: int = c("i64")
    tokens: int = c("i64")
    top_k: int = c("i64")
    row_of: int = c("const int*")
    entry_of: int = c("const i64*")
    end: int = c("const int*", "The rows in use, padding included.")


@dataclass(slots=True)
class SumArgs:
    """Of unpermute's sum."""

    WORDS: ClassVar = True
    y: int = c("const char*", "[rows, H]")
    y_stride: int = c("i64", "In bytes.")
    weights: int = c("const float*", "[rows], or null.")
    out: int = c("char*", "[tokens, H]")
    row_bytes: int = c("i64")
    tokens: int = c("i64")
    top_k: int = c("i64")
    row_of: int = c("const int*")


@dataclass(slots=True)
class GradientArgs:
    """Of the gradient of unpermute's sum."""

    WORDS: ClassVar = True
    grad_out: int = c("const char*", "[tokens, H]")
    grad_stride: int = c("i64")
    y: int = c("const char*", "Null if the weights take no gradient.")
    y_stride: int = c("i64")
    weights: int = c("const float*")
    grad_y: int = c("char*")
    grad_weights: int = c("float*")
    row_bytes: int = c("i64")
    rows: int = c("i64")
    tokens: int = c("i64")
    top_k: int = c("i64")
    entry_of: int = c("const i64*")


STRUCTS = (
    *(FaultRecord, AbortFlag, Report, Counters, Epochs, Source, Link, ActiveRanks, ActiveRank),
    *(Header, Partial, Channel, Entry, Gap, DevComm, KernelArgs),
    *(SortArgs, SpreadArgs, SumArgs, GradientArgs),
)

ARGS_FIELDS = tuple(field.name for field in fields(KernelArgs))
words_of = attrgetter(*ARGS_FIELDS)
