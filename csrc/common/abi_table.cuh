// Written by `make generated` from hybrid_ep/plan/abi.py. Change that file, not this one.
// clang-format off
#pragma once

#include "common/types.cuh"

// NVRTC has the macro alone, and the other compilers have it only from a header.
#ifndef offsetof
#define offsetof(type, member) __builtin_offsetof(type, member)
#endif

namespace hep {

constexpr int kSharedBytes = 232448;
constexpr int kMaxNodeSize = 256;
constexpr int kMaxTopK = 64;
constexpr int kScaleGroup = 128;
constexpr int kMxfp8Block = 32;
constexpr int kNvfp4Block = 16;
constexpr int kSwizzleRows = 128;
constexpr int kRoleBits = 4;
constexpr int kWarpBits = 5;
constexpr int kChannelShift = 16;
constexpr int kPermuteThreads = 256;

// The parts of a call that one launch runs, as bits.
enum Phase : int {
  kNotify = 1,
  kCount = 2,
  kMove = 4,
  kWeigh = 8,
  kSumSlots = 16,
};

// Of a dispatch's output.
enum Layout : int {
  kGrouped = 0,
  kPlain = 1,
  kBatched = 2,
};

// What a dispatch does to quantized rows and their scales, as bits.
enum Fp8Flag : int {
  kCast = 1,
  kRoundScale = 2,
  kPackScales = 4,
  kNvfp4 = 8,
  kSwizzle = 16,
};

// What a rank sends in place of its call's signature when it cannot take part.
enum SkipReason : u64 {
  kRefused = ~0ull,
  kBadId = ~1ull,
  kOverflowed = ~2ull,
  kStale = ~3ull,
  kBadScale = ~4ull,
};

// What a warp group does. Roles from `stage` on have progress counters.
enum class Role : int {
  idle = 0,
  signal = 1,
  send = 2,
  credit = 3,
  stage = 4,
  rdma_receive = 5,
  receive = 6,
  rank_sum = 7,
  node_sum = 8,
  source_sum = 9,
};

// What a kernel was doing when a wait failed.
enum class Step : u64 {
  notify = 0,
  stage = 1,
  rail = 2,
  forward = 3,
  receive = 4,
  rank_sum = 5,
  node_sum = 6,
  source_sum = 7,
  drain = 8,
};

// What went wrong.
enum class Fault : u64 {
  none = 0,
  timeout = 1,
  transport = 2,
  skipped = 3,
  overflow = 4,
};

// Pinned host memory. The kernel writes `fault` last, and the host clears it.
struct FaultRecord {
  u64 fault;
  u64 step;
  u64 peer;
  u64 detail;
  u64 extra;
};
static_assert(sizeof(FaultRecord) == 40 && offsetof(FaultRecord, extra) == 32);

// Pinned host memory, which every wait polls.
struct AbortFlag {
  u64 abort;  // Set by the host, or with `fatal`. Ends every wait, for good.
  FaultRecord fatal;
};
static_assert(sizeof(AbortFlag) == 48 && offsetof(AbortFlag, fatal) == 8);

// Pinned host memory, which kernels write.
struct Report {
  AbortFlag abort_flag;
  FaultRecord fault;  // One that leaves the executor usable.
  u64 call_id;  // Written last: the counts below belong to this call.
  u64 skipped;
  u64 rows;
  u64 entries;
};
static_assert(sizeof(Report) == 120 && offsetof(Report, entries) == 112);

// Rows that reached this rank, by call and link, and rows that it dropped.
struct Counters {
  u64 dispatch_nvlink;
  u64 dispatch_rail;
  u64 dispatch_dropped;
  u64 combine_nvlink;
  u64 combine_rail;
};
static_assert(sizeof(Counters) == 40 && offsetof(Counters, combine_rail) == 32);

// A channel's count of calls. The two lie together, so that a kernel opens with one trip.
struct Epochs {
  u64 latest;
  u64 passing;  // The call that would pass a started one in its workspace.
};
static_assert(sizeof(Epochs) == 16 && offsetof(Epochs, passing) == 8);

// Where this rank finds a source's rows: in which segment of which node rank.
struct Source {
  int via;
  int segment;
  int notify;  // The place of its notify on this rank. Without masks, its rank.
};
static_assert(sizeof(Source) == 12 && offsetof(Source, notify) == 8);

// One end of a rail. It carries the tokens of `stream` that chose one of a range of ranks.
struct Link {
  int peer;
  int local_ring;  // Numbers its ring and flags at this end.
  int remote_ring;  // And at the peer's.
  int stream;
  int first_rank;
  int end_rank;
};
static_assert(sizeof(Link) == 24 && offsetof(Link, end_rank) == 20);

// Who takes part under a mask. An `ActiveRank` for each rank follows it.
struct ActiveRanks {
  u32 generation;  // How often the mask has been set.
  int forwarder_links;
  int streams;
};
static_assert(sizeof(ActiveRanks) == 12 && offsetof(ActiveRanks, streams) == 8);

// The first `ActiveRanks::streams` of these also list the streams in use, ascending.
struct ActiveRank {
  int masked;
  int stream;
};
static_assert(sizeof(ActiveRank) == 8 && offsetof(ActiveRank, stream) == 4);

// The start of a notify.
struct alignas(16) Header {
  u64 signature;  // The call's, or a `SkipReason`.
  int first_token;
  int tokens;
  int zero_copy;
  int bad_token;
  u64 detail;  // The bad id, or else the call id.
};
static_assert(sizeof(Header) == 32 && offsetof(Header, detail) == 24);

// What a rank tells the reader of its partial sum for a token: where to find it.
struct alignas(16) Partial {
  u32 place;  // A `Place`.
  u32 weight;  // Or its slot, if the reader has the weights.
  i64 offset;  // What it counts from depends on the place.
};
static_assert(sizeof(Partial) == 16 && offsetof(Partial, offset) == 8);

// A channel's part of a route.
struct alignas(16) Channel {
  int first_entry;
  int entries;
  int longest;  // The most tokens that any stream has in it.
  u32 overflowed : 1;  // Rows were lost that the caller did not allow to drop.
  u32 generation : 31;  // Of the mask under which it was made.
};
static_assert(sizeof(Channel) == 16 && offsetof(Channel, longest) == 8);

// A token that came to this rank. Its `top_k` targets follow it.
struct alignas(16) Entry {
  u32 position;
  int token;  // On its source.
  u16 via;
  u16 segment;
  int plain_row;
};
static_assert(sizeof(Entry) == 16 && offsetof(Entry, plain_row) == 12);

// Rows of the output that hold no token.
struct Gap {
  int begin;
  int end;
};
static_assert(sizeof(Gap) == 8 && offsetof(Gap, end) == 4);

// The same for every call in one workspace.
struct DevComm {
  alignas(8) int rank;
  alignas(8) int ranks;
  alignas(8) int node;
  alignas(8) int nodes;
  alignas(8) int first_rank;
  alignas(8) int node_size;
  alignas(8) int hidden;
  alignas(8) int top_k;
  alignas(8) int channel_tokens;  // A channel's capacity.
  alignas(8) int streams;  // The sources that this rank forwards for, itself included.
  alignas(8) int own_stream;
  alignas(8) int rings;  // The most rail rings that any rank has on one side.
  alignas(8) int chunk_tokens;
  alignas(8) int rail_depth;
  alignas(8) int nvlink_depth;
  alignas(8) int stage_ahead;
  alignas(8) int read_ahead;  // Bytes that an SM should have on request from its peers.
  alignas(8) int smallest_node;  // The fewest ranks that a node has.
  alignas(8) int push_window;  // Tokens in a ring of pushed sums, or 0 if sums are pulled.
  alignas(8) int push_places;  // That ring's places for one token.
  alignas(8) int sum_batch;  // The most of a node's sums that a worker takes at once.
  alignas(8) int rank_batch;  // And of a rank's.
  alignas(8) int workspace;  // Its number. The normal one is the first.
  alignas(8) int workspaces;
  alignas(8) int most_channels;  // Of any workspace.
  alignas(8) int rank_bits;
  alignas(8) int position_bits;
  u64 timeout_ns;
  alignas(8) int link_read_ns;  // This and the next two are for the link model.
  alignas(8) int link_ns_per_mib;
  i64 link_clocks;  // In every rank's region: when its port is free, in and out.
  char* region;
  char* const* regions;  // [node_size]
  char* const* buffers;  // [number][node_size]: zero-copy buffers. Number 0 is null.
  const Source* sources;  // [ranks]
  const int* node_of;  // [ranks]
  const int* node_starts;  // [ranks]: the first rank of each one's node.
  const Link* forwarder_links;  // [nodes - 1], to this rank's forwarders.
  const Link* source_links;  // [streams - 1], to the sources that it forwards for.
  const ActiveRanks* active_ranks;
  const void* transport_state;
  Epochs* epochs;  // [most_channels]. The next workspace's follow.
  u64* first_failure;
  Counters* counters;
  u64* expert_rows;  // [experts]
  u64* waited_ns;  // [ranks]
  Report* report;
  u64* signatures;  // Host memory, [ranks]: each rank's, in a call that was skipped.
  u64* host_counts;  // Host memory, [experts].
  i64 parity_bytes;  // plan/layout.py says which regions move by this in odd calls.
  i64 node_flags;  // From here on, offsets in every rank's region.
  i64 stalls;  // One for all workspaces.
  i64 notify_flags;
  i64 weight_flags;
  i64 choices;
  i64 notifies;
  i64 outgoing_notifies;
  i64 token_slots;
  i64 send_buffer;
  i64 send_metadata;
  i64 recv_buffer;
  i64 recv_metadata;
  i64 return_buffer;
  i64 return_metadata;
  i64 progress;
  i64 flags;
  i64 ring;
  i64 partials;
  i64 values;
  alignas(8) int choices_counts;  // From here on, the `NotifySizes` of plan/workspace.py.
  alignas(8) int choices_bytes;
  alignas(8) int notify_counts;
  alignas(8) int notify_bytes;
  alignas(8) int slot_head;
  alignas(8) int slot_bytes;
};
static_assert(sizeof(DevComm) == 600 && offsetof(DevComm, slot_bytes) == 592);

// What differs from launch to launch.
struct KernelArgs {
  alignas(8) int phases;
  u64 signature;
  u64 call_id;  // The host's number for the call, in each of its launches.
  const u32* warp_map;  // [block][warp]
  alignas(8) int tokens;  // On this rank.
  alignas(8) int run_tokens;  // In each channel but the last ones.
  alignas(8) int prestaged;  // A channel's tokens that are staged while the host awaits counts.
  alignas(8) int zero_copy;  // The number of the buffer that holds `x`, if peers may read it.
  int* route;
  int* entries;
  alignas(8) int layout;
  alignas(8) int local_experts;
  alignas(8) int rows;  // In the output.
  alignas(8) int slab_rows;  // In each expert's part of a batched one.
  const char* x;
  i64 x_stride;
  char* out;
  alignas(8) int item_bytes;  // This and the two pitches are those of the `WireFormat`.
  alignas(8) int pitch;  // No rows travel if it is 0.
  alignas(8) int metadata_pitch;
  const float* weights;
  float* weights_out;
  alignas(8) int routes;  // Whether a dispatch works out a new routing, from the next fields.
  const void* ids;
  alignas(8) int id_bytes;
  alignas(8) int align;
  alignas(8) int drop;
  const u32* placement;
  alignas(8) int experts;  // The placement's ids: those of the experts, then of any spare slots.
  int* summary;  // rows_needed, counts, offsets.
  int* summary_out;  // The caller's copy of `summary`, along a handle too.
  i64* topk_ids;
  alignas(8) int zero_unused;  // Whether unused rows are zeroed, as padding always is.
  alignas(8) int fp8;  // `Fp8Flag`s.
  alignas(8) int scale_words;
  const float* global_scale;
  const u32* scales;
  i64 scale_row_stride;
  i64 scale_column_stride;
  u32* scales_out;
  i64 out_slab_stride;  // This and the next two are the strides of `scales_out`.
  i64 out_row_stride;
  i64 out_column_stride;
  const float* values;  // One for each weight of the dispatch, to go to its source.
  const char* bias;
};
static_assert(sizeof(KernelArgs) == 360 && offsetof(KernelArgs, bias) == 352);

// Of permute's kernels that order the entries.
struct SortArgs {
  const i64* ids;
  i64 entries;
  i64 experts;
  i64 segments;
  i64 align;
  i64 rows;  // The output's, or the most that it could have.
  i64 report_overflow;
  int* table;  // [experts, segments], zeroed: counts, then first ordinals.
  int* counts;  // [experts]
  int* offsets;  // [experts + 1]
  int* rows_needed;
  int* row_of;  // [entries], -1 for none.
  i64* entry_of;  // [rows], filled with `entries`, which stands for none.
};
static_assert(sizeof(SortArgs) == 104 && offsetof(SortArgs, entry_of) == 96);

// Of permute's copy of the rows.
struct SpreadArgs {
  const char* x;
  i64 x_stride;  // In bytes.
  char* out;
  i64 row_bytes;
  i64 tokens;
  i64 top_k;
  const int* row_of;
  const i64* entry_of;
  const int* end;  // The rows in use, padding included.
};
static_assert(sizeof(SpreadArgs) == 72 && offsetof(SpreadArgs, end) == 64);

// Of unpermute's sum.
struct SumArgs {
  const char* y;  // [rows, H]
  i64 y_stride;  // In bytes.
  const float* weights;  // [rows], or null.
  char* out;  // [tokens, H]
  i64 row_bytes;
  i64 tokens;
  i64 top_k;
  const int* row_of;
};
static_assert(sizeof(SumArgs) == 64 && offsetof(SumArgs, row_of) == 56);

// Of the gradient of unpermute's sum.
struct GradientArgs {
  const char* grad_out;  // [tokens, H]
  i64 grad_stride;
  const char* y;  // Null if the weights take no gradient.
  i64 y_stride;
  const float* weights;
  char* grad_y;
  float* grad_weights;
  i64 row_bytes;
  i64 rows;
  i64 tokens;
  i64 top_k;
  const i64* entry_of;
};
static_assert(sizeof(GradientArgs) == 96 && offsetof(GradientArgs, entry_of) == 88);

}  // namespace hep
