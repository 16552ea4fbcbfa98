// A worker: a warp that moves rows through its own slot of shared memory, by TMA.
#pragma once

#include "core/block.cuh"

namespace hep {

// Some of a row's channels, counted in items.
struct Span {
  int begin, end;
};

template <class Unit>
__device__ __forceinline__ void copy_units(char* to, const char* from, int bytes) {
  const int units = bytes / sizeof(Unit);
#pragma unroll 4
  for (int unit = lane_id(); unit < units; unit += kWarpSize)
    reinterpret_cast<Unit*>(to)[unit] = reinterpret_cast<const Unit*>(from)[unit];
}

// A warp's copy of bytes that TMA cannot take, since it needs multiples of 16.
static __device__ __noinline__ void copy_ragged(char* to, const char* from, int bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  if (bits % 8 == 0)
    copy_units<u64>(to, from, bytes);
  else if (bits % 4 == 0)
    copy_units<u32>(to, from, bytes);
  else if (bits % 2 == 0)
    copy_units<u16>(to, from, bytes);
  else
    copy_units<u8>(to, from, bytes);
}

// How many of the bytes at `address` can go by TMA.
__device__ __forceinline__ int bulk_bytes(const char* address, int bytes) {
  return reinterpret_cast<u64>(address) % 16 == 0 ? bytes & ~15 : 0;
}

// Whether this call is done with some bytes once it has touched them. It guides the L2 cache.
enum Use : bool { kAgain = false, kOnce = true };

// All lanes call every method together.
struct Worker {
  char* slot;
  u64* barriers;
  // The job's list: the targets of a copy or the terms of a sum, each with a word of the job's own.
  char** rows;
  u32* tags;
  int count = 0;
  u32 parities = 0;

  __device__ Worker(Shared& shared, int index)
      : slot(shared.slots[index]),
        barriers(shared.barriers[index]),
        rows(shared.rows[index]),
        tags(shared.tags[index]) {}

  __device__ void clear() {
    __syncwarp();
    count = 0;
  }

  // Adds the rows of the lanes that have one, in lane order.
  __device__ void append(bool has, const char* row, u32 tag) {
    const u32 lanes = __ballot_sync(kAllLanes, has);
    if (has) {
      const int place = count + __popc(lanes & lanes_below());
      rows[place] = const_cast<char*>(row);
      tags[place] = tag;
    }
    count += __popc(lanes);
    __syncwarp();
  }

  // Makes the slot safe to fill: its stores have read it, and so have the lanes.
  __device__ void reclaim() const {
    ptx::bulk_wait_read();
    ptx::fence_async_shared();
    __syncwarp();
  }

  // Starts to load `bytes` into the slot, from the start of `tile` on.
  __device__ void fetch(int tile, const char* from, int bytes, Use use) const {
    char* to = slot + tile * kTileBytes;
    const int bulk = bulk_bytes(from, bytes);
    if (lane_id() == 0) {
      ptx::barrier_expect(barriers + tile, bulk);
      if (bulk) ptx::bulk_load(to, from, bulk, barriers + tile, ptx::cache_policy(use));
    }
    if (bulk < bytes) copy_ragged(to + bulk, from + bulk, bytes - bulk);
  }

  // A load always lands, so this wait needs no deadline.
  __device__ void await(int tile) {
    while (!ptx::barrier_test(barriers + tile, parities >> tile & 1)) {
    }
    parities ^= 1u << tile;
    __syncwarp();
  }

  // Starts to store the slot's first `bytes` at `offset` in every row of the list.
  __device__ void scatter(i64 offset, int bytes, Use use) const {
    ptx::fence_async_shared();
    __syncwarp();
    bool ragged = false;
    for (int target = lane_id(); target < count; target += kWarpSize) {
      char* to = rows[target] + offset;
      const int bulk = bulk_bytes(to, bytes);
      if (bulk) ptx::bulk_store(to, slot, bulk, ptx::cache_policy(use));
      ragged |= bulk < bytes;
    }
    ptx::bulk_commit();
    if (!__any_sync(kAllLanes, ragged)) return;
    for (int target = 0; target < count; ++target) {
      char* to = rows[target] + offset;
      const int bulk = bulk_bytes(to, bytes);
      if (bulk < bytes) copy_ragged(to + bulk, slot + bulk, bytes - bulk);
    }
  }

  // Reads part of a row once, and writes it to every row of the list. The source is free on return.
  __device__ void broadcast(const char* from, Span span, int item_bytes, Use source, Use targets) {
    const int end = span.end * item_bytes;
    for (int offset = span.begin * item_bytes; offset < end; offset += kSlotBytes) {
      const int bytes = min(kSlotBytes, end - offset);
      reclaim();
      fetch(0, from + offset, bytes, source);
      await(0);
      scatter(offset, bytes, targets);
    }
  }

  // Waits for the stores to land, so that a release after this covers them.
  __device__ void settle() const {
    ptx::bulk_wait_written();
    ptx::fence_async_global();
    __syncwarp();
  }
};

// Ends a wait in which each lane acquired something for the warp, which TMA may touch from now on.
__device__ __forceinline__ bool all_acquired(bool acquired) {
  __syncwarp();
  ptx::fence_async_global();
  return __all_sync(kAllLanes, acquired);
}

// Spreads `jobs` rows evenly over a block's workers, cutting rows where there are few.
// Calls `work(job, span)` for this warp's share.
template <class Work>
__device__ __forceinline__ void for_each_share(int jobs, int items, Work work) {
  constexpr int kPartItems = kTileBytes / 2;
  const int parts = max(1, ceil_div(items, kPartItems));
  const i64 total = static_cast<i64>(jobs) * parts;
  const int end = total * (warp_id() + 1) / kWorkers;
  for (int part = total * warp_id() / kWorkers; part < end;) {
    const int job = part / parts;
    const int stop = min(end, (job + 1) * parts);
    work(job, Span{(part - job * parts) * kPartItems, min(items, (stop - job * parts) * kPartItems)});
    part = stop;
  }
}

}  // namespace hep
