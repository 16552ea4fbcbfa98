// A block's shared memory, and its view of the call.
#pragma once

#include "core/roster.cuh"

namespace hep {

// A worker is a warp that moves rows. It has a slot to itself, which a sum cuts into tiles.
constexpr int kWorkers = HEP_WORKERS;
constexpr int kTiles = 4;
constexpr int kTileBytes = HEP_TILE_BYTES;
constexpr int kSlotBytes = kTiles * kTileBytes;

constexpr int kWarps = kWorkers + 1;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxTopK = 64;
constexpr int kListRows = kMaxTopK + 2;  // With a bias, and the place of an inner sum.
constexpr int kMaxNodeSize = 256;
constexpr int kLineBytes = 128;

// Short loops that count threads this way run beside those that count from the start.
__device__ __forceinline__ int thread_from_end() { return kThreads - 1 - threadIdx.x; }

// `warp_id`, for a whole warp to branch on.
__device__ __forceinline__ int own_warp() { return ptx::uniform(warp_id()); }

// A barrier, and whether all threads say yes.
__device__ __forceinline__ bool all_in_block(bool yes) {
  return ptx::uniform(__syncthreads_and(yes));
}

// What a summing warp has to do.
struct Shift {
  u32 duty;
  int jobs, first_entry;
};

struct Shared {
  char slots[kWorkers][kSlotBytes];  // Routing uses these as scratch, while they hold no row.
  u64 barriers[kWorkers][kTiles];
  char* rows[kWorkers][kListRows];
  u32 tags[kWorkers][kListRows];
  char* regions[kMaxNodeSize];
  char* lent[kMaxNodeSize];  // The zero-copy buffer that each rank lends in this call, or null.
  u32 positions[kWarpSize];  // By warp.
  u32 tickets[kWarpSize];    // By team.
  u32 subtotals[kWarpSize];  // By warp, for sums across the block.
  Shift shifts[kWarps];
  u64 epoch;
  u32 first_bad_pair, longest;
};

static_assert(sizeof(Shared) <= HEP_SHARED_BYTES && kWarps <= kWarpSize);

__device__ __forceinline__ Shared& block_shared() {
  return *reinterpret_cast<Shared*>(ptx::dynamic_shared());
}

struct Block {
  const World& world;
  const Call& call;
  Shared& shared;
  Watch watch;

  __device__ Block(const World& world, const Call& call)
      : world(world),
        call(call),
        shared(block_shared()),
        watch{&world.report->alarm, world.first_failure, world.timeout_ns} {}

  // Sets up shared memory, and counts the call if this launch begins it. False once broken.
  __device__ bool open() {
    const bool begins = call.phases & kGreet;
    const u64 epoch = world.epochs[blockIdx.x].latest + begins;
    const bool broken = ptx::load_relaxed(world.first_failure);
    const int thread = threadIdx.x;
    char* region = world.regions[min(thread, world.node_size - 1)];
    if (const int warp = own_warp(); warp < kWorkers && ptx::elect()) {
      for (u64& barrier : shared.barriers[warp]) ptx::barrier_init(&barrier);
    }
    if (thread < world.node_size) shared.regions[thread] = region;
    if (thread < kWarpSize) shared.positions[thread] = shared.tickets[thread] = 0;
    if (thread == 0) {
      shared.epoch = epoch;
      shared.first_bad_pair = ~0u;
      shared.longest = 0;
    }
    ptx::fence_async_shared();
    if (!all_in_block(!broken)) return false;
    if (begins && thread == 0) world.epochs[blockIdx.x].latest = epoch;
    return true;
  }

  // The number of this call. It lives on the device, so that a replayed graph moves it on too.
  __device__ u64 epoch() const { return shared.epoch; }

  // Consecutive calls alternate between two copies of what a peer may write one call early.
  __device__ i64 parity() const { return (epoch() & 1) * world.parity_bytes; }

  // This rank's index in its node.
  __device__ int local() const { return world.rank - world.first_rank; }

  __device__ bool in_node(int rank) const {
    return static_cast<u32>(rank - world.first_rank) < static_cast<u32>(world.node_size);
  }

  __device__ int first_token(int channel) const { return channel * call.run_tokens; }

  __device__ int tokens_in(int channel) const {
    return max(0, min(call.run_tokens, call.tokens - first_token(channel)));
  }

  // Every role walks its channel in this order, which is what keeps rings from deadlocking.
  __device__ u32 position(int index, int source = 0) const {
    return index << world.rank_bits | source;
  }
  __device__ int index_at(u32 position) const { return position >> world.rank_bits; }
  __device__ int source_at(u32 position) const { return position & ((1u << world.rank_bits) - 1); }

  __device__ u32* scratch() const { return reinterpret_cast<u32*>(shared.slots); }
};

// The block asks for the first lines of some bytes, so that its trips for them overlap.
__device__ __forceinline__ void prefetch_lines(const void* first, int bytes) {
  const int offset = threadIdx.x * kLineBytes;
  if (offset < bytes) ptx::prefetch(static_cast<const char*>(first) + offset);
}

// Acquires a word that `writer` sets.
__device__ __forceinline__ u64 load_signal(const Block& block, const u64* word, int writer) {
  static_assert(kNvlink == kRail, "one load serves both");
  return writer == block.world.rank ? ptx::load_acquire<kBypass>(word)
                                    : ptx::load_acquire<kNvlink>(word);
}

struct Slot {
  char *row, *note;
};

// Where rows and their notes lie in a region.
struct Area {
  i64 rows, notes;

  __device__ i64 row(const Call& call, i64 index) const { return rows + index * call.pitch; }
  __device__ i64 note(const Call& call, i64 index) const { return notes + index * call.note_pitch; }

  __device__ Slot slot(const Call& call, char* region, i64 index) const {
    return {region + row(call, index), region + note(call, index)};
  }
};

template <class T>
__device__ __forceinline__ T* at(char* base, i64 offset) {
  return reinterpret_cast<T*>(base + offset);
}

// A warp adds to a statistic.
__device__ __forceinline__ void count_rows(u64& counter, u32 rows) {
  if (lane_id() == 0 && rows) atomicAdd(&counter, static_cast<u64>(rows));
}

__device__ __forceinline__ void count_lanes(u64& counter, bool has_row) {
  count_rows(counter, __popc(__ballot_sync(kAllLanes, has_row)));
}

}  // namespace hep
