// Teams of warps, and the marks by which they tell other teams how far they are.
//
// A team has one role in one channel. Its warps draw jobs in ascending position, and each shows the
// position that it is working on. The least of those is the team's mark: all its jobs below it are
// done. The herald publishes marks, so that no worker ever stalls on a system-wide fence.
#pragma once

#include "core/worker.cuh"

namespace hep {

// `Role` in plan/_crew.py mirrors this. Roles from `stage` on have marks.
enum class Role { idle, herald, send, invite, stage, relay, deliver, rank_sum, node_sum, home_sum };

constexpr u32 kFinished = ~1u, kFailed = ~0u;

// A warp's line in the plan's crew.
struct Duty {
  u32 bits;

  __device__ Role role() const { return static_cast<Role>(bits & 15); }
  __device__ int team() const { return bits >> 4 & 31; }  // Its first warp.
  __device__ int worker() const { return bits >> 9 & 31; }
  __device__ int channel() const { return bits >> 16; }

  __device__ Duty with(Role role, int team) const {
    return {(bits & ~511u) | team << 4 | static_cast<u32>(role)};
  }
};

// A block's crew as a warp holds it: lane w has the duty of warp w.
__device__ __forceinline__ Duty read_crew(const Block& block) {
  return {lane_id() < kWarps ? block.call.crew[blockIdx.x * kWarps + lane_id()] : 0};
}

__device__ __forceinline__ Duty own_duty(Duty crew) {
  return {__shfl_sync(kAllLanes, crew.bits, own_warp())};
}

// A word that says `position` and is valid in this call only.
__device__ __forceinline__ u64 stamp(const Block& block, u32 position) {
  const u32 last = ~0u >> (32 - block.world.position_bits);
  return block.epoch() << block.world.position_bits | min(position, last);
}

// Where every rank of the node keeps the mark of rank `local`'s team.
__device__ __forceinline__ i64 mark_offset(const Block& block, Role role, int channel, int local) {
  const int team = (static_cast<int>(role) - static_cast<int>(Role::stage)) * gridDim.x + channel;
  return block.world.marks + (team * block.world.node_size + local) * 8;
}

// What a lane waits for: that a word of this rank's region holds a stamp above `position`.
struct Awaited {
  i64 offset;
  u32 position;
  int peer;  // Who writes it.
};

// The warp waits for what each lane `wants`. Whatever a lane has acquired by then, all may touch,
// by TMA too. `seen` becomes the position in the lane's word.
__device__ __forceinline__ bool await_stamp(const Block& block, Step step, Awaited awaited,
                                            bool wants, u32& seen) {
  const u64* word = at<u64>(block.world.region, awaited.offset);
  const u64 zero = stamp(block, 0), finished = stamp(block, kFinished) - zero;
  const bool ok = block.watch.until<Callers::whole_warp>(step, awaited.peer, [&] {
    if (!wants) return true;
    const u64 position = load_signal(block, word, awaited.peer) - zero;
    seen = position <= finished ? position : 0;
    return seen > awaited.position;
  });
  __syncwarp();
  ptx::fence_async_global();
  return ok;
}

__device__ __forceinline__ bool await_stamp(const Block& block, Step step, Awaited awaited,
                                            bool wants = true) {
  u32 seen;
  return await_stamp(block, step, awaited, wants, seen);
}

// That rank `local`'s team has done all its jobs up to `position`.
__device__ __forceinline__ Awaited mark(const Block& block, Role role, int channel, int local,
                                        u32 position) {
  return {mark_offset(block, role, channel, local), position, block.world.first_rank + local};
}

// The marks of one role and channel as a warp last saw them, which spares most jobs a trip to
// memory. Lane p remembers rank p's, so a larger node's other ranks are always looked up.
struct KnownMarks {
  u32 seen = 0;

  __device__ bool await(const Block& block, Step step, Role role, int channel, int local,
                        u32 position) {
    const bool mine = lane_id() == local;
    if (__any_sync(kAllLanes, mine && seen > position)) return true;
    u32 latest = 0;
    const bool ok =
        await_stamp(block, step, mark(block, role, channel, local, position), true, latest);
    if (mine) seen = latest;
    return ok;
  }
};

// Waits for a mark of every rank in the node.
__device__ __forceinline__ bool await_node(const Block& block, Step step, Role role, int channel,
                                           u32 position) {
  const int ranks = block.world.node_size;
  ROLLED for (int local = lane_id(); local - lane_id() < ranks; local += kWarpSize) {
    const bool due = local < ranks && !is_masked(block.world, block.world.first_rank + local);
    if (!await_stamp(block, step, mark(block, role, channel, local, position), due)) return false;
  }
  return true;
}

// The team's next job.
__device__ __forceinline__ int draw(const Block& block, int team) {
  u32 ticket = 0;
  if (lane_id() == 0) ticket = atomicAdd(&block.shared.tickets[team], 1u);
  return __shfl_sync(kAllLanes, ticket, 0);
}

// Says that this warp's earlier jobs are done. It must come before any wait in the new one.
__device__ __forceinline__ void reach(const Block& block, u32 position) {
  __syncwarp();
  ptx::store_release_block(&block.shared.positions[warp_id()], position);
}

__device__ __forceinline__ void retire(const Block& block, bool ok) {
  ptx::bulk_wait_read();  // Shared memory must outlive the stores that read it.
  reach(block, ok ? kFinished : kFailed);
}

// Lane w speaks for the team that starts at warp w. `teams` has a bit for each such lane.
__device__ __forceinline__ void publish_to_node(const Block& block, u32 teams, i64 offset,
                                                u64 word) {
  ptx::fence<kNvlink>();
  ROLLED for (; teams; teams &= teams - 1) {
    const int team = __ffs(teams) - 1;
    const i64 their_offset = __shfl_sync(kAllLanes, offset, team);
    const u64 their_word = __shfl_sync(kAllLanes, word, team);
    ROLLED for (int local = lane_id(); local < block.world.node_size; local += kWarpSize) {
      if (local != block.local())
        ptx::store_relaxed(at<u64>(block.shared.regions[local], their_offset), their_word);
    }
  }
}

// Publishes the marks of this block's teams until all have finished, or one of their warps fails.
// Those warps' waits have deadlines, so this one needs none.
__device__ __forceinline__ bool herald(const Block& block, Duty duty) {
  const bool marked = duty.role() >= Role::stage;
  const bool speaks = marked && duty.team() == lane_id();
  const bool for_node = duty.role() != Role::home_sum && block.world.node_size > 1;
  const u32 speakers = __ballot_sync(kAllLanes, speaks);
  const i64 offset = mark_offset(block, duty.role(), duty.channel(), block.local());
  u32 published = 0;
  while (__any_sync(kAllLanes, speaks && published != kFinished)) {
    const u32 position = marked ? ptx::load_acquire_block(&block.shared.positions[lane_id()]) : 0;
    __syncwarp();
    if (__any_sync(kAllLanes, position == kFailed)) return false;
    u32 reached = 0;
    ROLLED for (u32 teams = speakers; teams; teams &= teams - 1) {
      const int team = __ffs(teams) - 1;
      const u32 least =
          __reduce_min_sync(kAllLanes, marked && duty.team() == team ? position : kFinished);
      if (lane_id() == team) reached = least;
    }
    const bool moved = reached > published;
    published = max(published, reached);
    // The bypass: this GPU's own readers need no system-wide fence.
    if (moved)
      ptx::store_release<kBypass>(at<u64>(block.world.region, offset), stamp(block, reached));
    if (const u32 teams = __ballot_sync(kAllLanes, moved && for_node))
      publish_to_node(block, teams, offset, stamp(block, reached));
    else
      ptx::pause();
  }
  return true;
}

// Holds the kernel until the node has read a zero-copy buffer, which its owner may then refill.
__device__ __forceinline__ void drain(const Block& block, Role readers) {
  if (block.call.lends)
    await_node(block, Step::drain, readers, blockIdx.x, block.position(block.world.channel_tokens));
}

}  // namespace hep
