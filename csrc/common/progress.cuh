// Groups of warps, and the progress counters by which they tell other groups how far they are.
//
// A group has one role in one channel. Its warps take jobs in ascending position, and each shows
// the position that it is working on. The least of those is the group's progress counter: all its
// jobs below it are done. The signal warp publishes progress counters, so that no worker ever
// stalls on a system-wide fence.
#pragma once

#include "common/copy.cuh"

namespace hep {

constexpr u32 kFinished = ~1u, kFailed = ~0u;

// A warp's line in the plan's warp map.
struct WarpRole {
  static constexpr u32 kRoleMask = (1 << kRoleBits) - 1, kWarpMask = (1 << kWarpBits) - 1;
  static constexpr int kWorkerShift = kRoleBits + kWarpBits;
  u32 bits;

  __device__ Role role() const { return static_cast<Role>(bits & kRoleMask); }
  __device__ int group() const { return bits >> kRoleBits & kWarpMask; }  // Its first warp.
  __device__ int worker() const { return bits >> kWorkerShift & kWarpMask; }
  __device__ int channel() const { return bits >> kChannelShift; }

  __device__ WarpRole with(Role role, int group) const {
    return {bits >> kWorkerShift << kWorkerShift | group << kRoleBits | static_cast<u32>(role)};
  }
};

// A block's warp map as a warp holds it: lane w has the role of warp w.
__device__ __forceinline__ WarpRole read_warp_map(const Block& block) {
  return {lane_id() < kWarps ? block.args.warp_map[blockIdx.x * kWarps + lane_id()] : 0};
}

__device__ __forceinline__ WarpRole own_role(WarpRole warp_map) {
  return {__shfl_sync(kAllLanes, warp_map.bits, own_warp())};
}

// The warps of `warp`'s group.
__device__ __forceinline__ int group_size(WarpRole warp_map, WarpRole warp) {
  return __popc(__ballot_sync(kAllLanes, warp_map.group() == warp.group()));
}

// A word that says `position` and is valid in this call only.
__device__ __forceinline__ u64 tagged(const Block& block, u32 position) {
  const u32 last = ~0u >> (32 - block.comm.position_bits);
  return block.epoch() << block.comm.position_bits | min(position, last);
}

// Where every rank of the node keeps the progress counter of rank `local`'s group.
__device__ __forceinline__ i64 progress_offset(const Block& block, Role role, int channel,
                                               int local) {
  const int group = (static_cast<int>(role) - static_cast<int>(Role::stage)) * gridDim.x + channel;
  return block.comm.progress + (group * block.comm.node_size + local) * 8;
}

// What a lane waits for: that a word of this rank's region holds a tagged word above `position`.
struct Awaited {
  i64 offset;
  u32 position;
  int peer;  // Who writes it.
};

// The position in a word that has been loaded, or 0 if an earlier call wrote it.
__device__ __forceinline__ u32 untagged(const Block& block, u64 word) {
  const u64 zero = tagged(block, 0), position = word - zero;
  return position <= tagged(block, kFinished) - zero ? position : 0;
}

// The warp looks for what each lane `wants`, and waits for those that `need` it. Gives the lanes
// that are content, or none if the wait failed. Whatever a lane has acquired by then, all may
// touch, by TMA too.
//
// A batch needs only its first job. To wait for a later one, with an earlier one in hand, could
// deadlock a ring.
__device__ __forceinline__ u32 await_some(const Block& block, Step step, Awaited awaited,
                                          bool wants, bool needs) {
  const u64* word = at<u64>(block.comm.region, awaited.offset);
  const auto lacks = [&](u64 seen) { return untagged(block, seen) <= awaited.position; };
  if (wants) wants = lacks(load_signal(block, word, awaited.peer));
  // Each acquire empties the SM's L1 cache, so a wait polls without, and then acquires again.
  const bool waits = __any_sync(kAllLanes, wants && needs);
  const bool ok = block.wait.until<Callers::whole_warp>(
      step, awaited.peer, [&] { return !wants || !needs || !lacks(ptx::load_relaxed(word)); });
  if (wants && waits) wants = lacks(load_signal(block, word, awaited.peer)) && !needs;
  __syncwarp();
  ptx::fence_async_global();
  return ok ? __ballot_sync(kAllLanes, !wants) : 0;
}

__device__ __forceinline__ bool await_tagged(const Block& block, Step step, Awaited awaited,
                                             bool wants = true) {
  return await_some(block, step, awaited, wants, true);
}

// How many leading jobs of `count` are among `lanes`.
__device__ __forceinline__ int leading_jobs(u32 lanes, int count) {
  return lanes == kAllLanes ? count : min(count, __ffs(~lanes) - 1);
}

// That rank `local`'s group has done all its jobs up to `position`.
__device__ __forceinline__ Awaited progress_of(const Block& block, Role role, int channel,
                                               int local, u32 position) {
  return {progress_offset(block, role, channel, local), position, block.comm.first_rank + local};
}

// The progress counters of one role and channel as a warp last saw them, which spares most batches
// a trip to memory. Lane p has rank p's, or in a larger node the least of p, p + 32 and so on.
struct CachedProgress {
  u32 seen = 0;

  // Like `await_some`, for the group of rank `local`.
  __device__ u32 await(const Block& block, Step step, Role role, int channel, int local,
                       u32 position, bool wants, bool needs) {
    const auto lacks = [&] {
      return (position >= __shfl_sync(kAllLanes, seen, local & 31)) & wants;
    };
    if (!__any_sync(kAllLanes, lacks())) return kAllLanes;
    refresh(block, role, channel);
    wants = lacks();
    const Awaited awaited = progress_of(block, role, channel, local, position);
    if (!await_tagged(block, step, awaited, wants && needs)) return 0;
    return __ballot_sync(kAllLanes, !wants || needs);
  }

 private:
  __device__ void refresh(const Block& block, Role role, int channel) {
    const DevComm& comm = block.comm;
    seen = kFinished;
    ROLLED for (int local = lane_id(); local < comm.node_size; local += kWarpSize) {
      const u64* word = at<u64>(comm.region, progress_offset(block, role, channel, local));
      if (!is_masked(comm, comm.first_rank + local))
        seen = min(seen, untagged(block, ptx::load_acquire<kNvlink>(word)));
    }
  }
};

// Waits for a progress counter of every rank in the node.
__device__ __forceinline__ bool await_node(const Block& block, Step step, Role role, int channel,
                                           u32 position) {
  const int ranks = block.comm.node_size;
  ROLLED for (int local = lane_id(); local - lane_id() < ranks; local += kWarpSize) {
    const bool due = local < ranks && !is_masked(block.comm, block.comm.first_rank + local);
    if (!await_tagged(block, step, progress_of(block, role, channel, local, position), due))
      return false;
  }
  return true;
}

// The first of the group's next `count` jobs.
__device__ __forceinline__ int next_job(const Block& block, int group, u32 count = 1) {
  u32 job = 0;
  if (lane_id() == 0) job = atomicAdd(&block.shared.job_counters[group], count);
  return __shfl_sync(kAllLanes, job, 0);
}

// A warp's way through its group's `jobs`. It takes `size` at a time, and has those from `job` to
// `end` in hand. Of the last `singles` it takes one at a time, so that the warps end together.
struct Batches {
  int group, jobs, size, singles = 0;
  int job = 0, end = 0;

  __device__ int count() const { return end - job; }

  // Takes more jobs if none is in hand. False if none is left.
  __device__ bool refill(const Block& block) {
    if (job == end) {
      const int wanted = end + singles > jobs ? 1 : size;
      job = next_job(block, group, wanted);
      end = min(job + wanted, jobs);
    }
    return job < end;
  }
};

// Says that this warp's earlier jobs are done. It must come before any wait in the new one.
__device__ __forceinline__ void advance(const Block& block, u32 position) {
  __syncwarp();
  ptx::store_release_block(&block.shared.positions[warp_id()], position);
}

__device__ __forceinline__ void finish(const Block& block, bool ok) {
  ptx::bulk_wait_read();  // Shared memory must outlive the stores that read it.
  advance(block, ok ? kFinished : kFailed);
}

// Lane w stands for the group that starts at warp w. `groups` has a bit for each such lane.
__device__ __forceinline__ void publish_to_node(const Block& block, u32 groups, i64 offset,
                                                u64 word) {
  ptx::fence<kNvlink>();
  link::signal_node();
  ROLLED for (; groups; groups &= groups - 1) {
    const int group = __ffs(groups) - 1;
    const i64 their_offset = __shfl_sync(kAllLanes, offset, group);
    const u64 their_word = __shfl_sync(kAllLanes, word, group);
    ROLLED for (int local = lane_id(); local < block.comm.node_size; local += kWarpSize) {
      if (local != block.local())
        ptx::store_relaxed(link::write(at<u64>(block.shared.regions[local], their_offset)),
                           their_word);
    }
  }
}

// Publishes the progress counters of this block's groups until all have finished, or one of their
// warps fails. Those warps' waits have deadlines, so this one needs none.
__device__ __forceinline__ bool signal_progress(const Block& block, WarpRole warp) {
  const bool has_progress = warp.role() >= Role::stage;
  const bool publishes = has_progress && warp.group() == lane_id();
  const bool for_node = warp.role() != Role::source_sum && block.comm.node_size > 1;
  const u32 publishers = __ballot_sync(kAllLanes, publishes);
  const i64 offset = progress_offset(block, warp.role(), warp.channel(), block.local());
  u32 published = 0;
  while (__any_sync(kAllLanes, publishes && published != kFinished)) {
    const u32 position =
        has_progress ? ptx::load_acquire_block(&block.shared.positions[lane_id()]) : 0;
    __syncwarp();
    if (__any_sync(kAllLanes, position == kFailed)) return false;
    u32 reached = 0;
    ROLLED for (u32 groups = publishers; groups; groups &= groups - 1) {
      const int group = __ffs(groups) - 1;
      const u32 least = __reduce_min_sync(
          kAllLanes, has_progress && warp.group() == group ? position : kFinished);
      if (lane_id() == group) reached = least;
    }
    const bool moved = reached > published;
    published = max(published, reached);
    // The bypass: this GPU's own readers need no system-wide fence.
    if (moved)
      ptx::store_release<kBypass>(at<u64>(block.comm.region, offset), tagged(block, reached));
    if (const u32 groups = __ballot_sync(kAllLanes, moved && for_node))
      publish_to_node(block, groups, offset, tagged(block, reached));
    else
      ptx::pause();
  }
  return true;
}

// Holds the kernel until the node has read a zero-copy buffer, which its owner may then refill.
__device__ __forceinline__ void drain(const Block& block, Role readers) {
  if (block.args.zero_copy)
    await_node(block, Step::drain, readers, blockIdx.x, block.position(block.comm.channel_tokens));
}

}  // namespace hep
