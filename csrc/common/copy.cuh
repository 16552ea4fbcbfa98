// A worker: a warp that moves rows through its own share of shared memory, by TMA.
#pragma once

#include "common/batch.cuh"

namespace hep {

// Some of a row's channels, counted in items.
struct Span {
  int begin, end;
};

// Empty if the call moves only metadata.
__device__ __forceinline__ Span whole_row(const Block& block) {
  return {0, block.args.pitch ? block.comm.hidden : 0};
}

// A warp copies with ordinary loads, `batch` of them in flight on each lane.
template <class Unit, int batch>
__device__ __forceinline__ void copy_units(char* to, const char* from, int bytes) {
  const int units = bytes / sizeof(Unit);
  ROLLED for (int first = lane_id(); first < units; first += batch * kWarpSize) {
    Unit held[batch];
#pragma unroll
    for (int step = 0; step < batch; ++step)
      if (first + step * kWarpSize < units)
        held[step] = reinterpret_cast<const Unit*>(from)[first + step * kWarpSize];
#pragma unroll
    for (int step = 0; step < batch; ++step)
      if (first + step * kWarpSize < units)
        reinterpret_cast<Unit*>(to)[first + step * kWarpSize] = held[step];
  }
}

// A warp's copy of bytes that TMA cannot take, since it needs multiples of 16.
__device__ __forceinline__ void copy_unaligned(char* to, const char* from, int bytes) {
  const u64 bits = reinterpret_cast<u64>(to) | reinterpret_cast<u64>(from) | bytes;
  if (bits % 4 == 0)
    copy_units<u32, 8>(to, from, bytes);
  else if (bits % 2 == 0)
    copy_units<u16, 8>(to, from, bytes);
  else
    copy_units<u8, 4>(to, from, bytes);
}

// Whether this call is done with some bytes once it has touched them. It guides the L2 cache.
enum Use : bool { kAgain = false, kOnce = true };

// Only a build for rows that are not whole 16-byte vectors checks. For others the host aligns all.
__device__ __forceinline__ bool is_unaligned(const char* address, int bytes) {
  return HEP_UNALIGNED && (reinterpret_cast<u64>(address) | bytes) % 16 != 0;
}

// All lanes call every method together. Offsets count from the start of the worker's share.
struct Worker {
  int number, first_byte, bytes;
  u32 parity = 0;  // Of its barrier.
  link::Timer timer;

  // With an even share.
  __device__ explicit Worker(int number) : Worker(number, number * kSlotBytes, kSlotBytes) {}

  __device__ Worker(int number, int first_byte, int bytes)
      : number(number), first_byte(first_byte), bytes(bytes) {}

  __device__ char* at(int offset) const {
    return reinterpret_cast<char*>(block_shared().slots) + first_byte + offset;
  }

  // Makes the share safe to fill: its stores have read it, and so have the lanes.
  __device__ void reclaim() const {
    ptx::bulk_wait_read();
    hand_to_tma();
  }

  // Comes between the lanes' accesses to the share and a bulk copy of the same bytes.
  __device__ void hand_to_tma() const {
    ptx::fence_async_shared();
    __syncwarp();
  }

  // Starts to load a batch: for each job, `row_bytes` and then `metadata_bytes` from the lane's
  // `slot`, `stride` after the job before. Gives the bytes to `await`.
  __device__ int fetch_batch(int count, int stride, Slot slot, int row_bytes, int metadata_bytes,
                             Use use) {
    timer.start_read(lane_id() < count, row_bytes ? slot.row : slot.metadata,
                     row_bytes + metadata_bytes);
    int requested = 0;
    ROLLED for (int job = 0; job < count; ++job) {
      const char* row = from_lane(link::real(slot.row), job);
      const char* metadata = from_lane(link::real(slot.metadata), job);
      if (row_bytes) requested += fetch(job * stride, row, row_bytes, use);
      if (metadata_bytes)
        requested += fetch(job * stride + row_bytes, metadata, metadata_bytes, use);
    }
    return requested;
  }

  // Waits for all the loads that have been started. They share a barrier, so they take one trip.
  __device__ void await(int requested) {
    if (ptx::elect()) ptx::barrier_expect(barrier(), requested);
    // A load always lands, so this wait needs no deadline.
    while (!ptx::barrier_test(barrier(), parity)) {
    }
    parity ^= 1;
    __syncwarp();
    timer.await();
  }

  // Starts to store bytes that have been handed to TMA. `commit` must follow.
  __device__ void store(char* to, int offset, int size, Use use) const {
    if (is_unaligned(to, size)) return copy_unaligned(to, at(offset), size);
    if (ptx::elect()) ptx::bulk_store(to, at(offset), size, ptx::cache_policy(use));
  }

  __device__ void commit() const { ptx::bulk_commit(); }

  // Waits for the stores to land, so that a release after this covers them.
  __device__ void settle() {
    ptx::bulk_wait_written();
    ptx::fence_async_global();
    __syncwarp();
  }

 private:
  __device__ u64* barrier() const { return &block_shared().barriers[number]; }

  __device__ int fetch(int offset, const char* from, int size, Use use) const {
    if (is_unaligned(from, size)) {
      copy_unaligned(at(offset), from, size);
      return 0;
    }
    if (ptx::elect()) ptx::bulk_load(at(offset), from, size, barrier(), ptx::cache_policy(use));
    return size;
  }
};

}  // namespace hep
