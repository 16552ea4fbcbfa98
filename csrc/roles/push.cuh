// The low-latency protocol. Every rank has a slot for each token of each rank. A sender fills
// slots, and its greeting follows as their signal. So a sending half need not wait for room.
#pragma once

#include "roles/rails.cuh"

namespace hep {

// A token's slot in an area that has room for every token of every rank.
__device__ __forceinline__ i64 push_slot(const Block& block, int rank, int index) {
  return (static_cast<i64>(rank) * gridDim.x + blockIdx.x) * block.world.channel_tokens + index;
}

// The inbox, for the slots of `sender`.
__device__ __forceinline__ Area push_inbox(const Block& block, int sender) {
  const World& world = block.world;
  return anchored(block, {world.inbox + block.parity(), world.inbox_notes + block.parity()},
                  static_cast<i64>(sender) * gridDim.x * world.channel_tokens);
}

// Rows for other nodes wait here for the NIC.
__device__ __forceinline__ Area push_outbox(const Block& block) {
  return {block.world.outbox + block.parity(), block.world.outbox_notes + block.parity()};
}

// The ticket counters of a call's two halves.
enum Half { kSending, kReceiving };

// Where a row from `sender` lies on this rank.
__device__ __forceinline__ Slot landed_slot(const Block& block, int sender, int index) {
  return push_inbox(block, sender)
      .slot(block.call, block.world.region, push_slot(block, sender, index));
}

// A warp puts `count` rows to `rank`, as this rank's from `index` on. They lie in part `shelf` of
// `from`.
__device__ __forceinline__ bool put_shelved(const Block& block, int rank, Area from, int shelf,
                                            int index, int count) {
  return put_rows(block, rail_of(block, blockIdx.x), rank, push_inbox(block, block.world.rank),
                  push_slot(block, block.world.rank, index), from, push_slot(block, shelf, index),
                  count);
}

// A sender's slots are free because it has heard everyone in the call before. But a replayed graph
// may begin a call between the halves of a started one, unseen by the host. So a sending half
// leaves word of the call that would pass it, and that call listens first.
struct LaneGuard {
  u64* word;
  u64 passing;

  __device__ explicit LaneGuard(const Block& block)
      : word(&block.world.epochs[blockIdx.x].passing), passing(*word) {}

  // The whole block calls it, once open. False if a wait failed.
  __device__ bool enter(const Block& block) const {
    const World& world = block.world;
    const bool sends = block.call.phases & kGreet, receives = block.call.phases & kMove;
    if (sends != receives && threadIdx.x == 0) *word = block.epoch() + sends;
    if (!rarely(sends && passing == block.epoch())) return true;
    const i64 other_copy = world.greeted + world.parity_bytes - 2 * block.parity();
    bool ok = true;
    ROLLED for (int rank = threadIdx.x; ok && rank < world.ranks; rank += kThreads) {
      ok = await_flag(block, flag_offset(block, other_copy, rank, blockIdx.x), rank,
                      /*timed=*/false, /*calls_ago=*/1);
    }
    ptx::fence_async_global();
    return all_in_block(ok);
  }
};

// A warp writes the greeting's heading on every rank of this node.
__device__ __forceinline__ void push_heading(const Block& block) {
  const Heading heading = heading_of(block);
  const i64 offset = greeting_offset(block, block.world.rank, blockIdx.x);
  ROLLED for (int local = lane_id(); local < block.world.node_size; local += kWarpSize) {
    *at<Heading>(block.shared.regions[local], offset) = heading;
  }
}

// Copies the rest of the greeting to the node's other ranks. The whole block calls it.
__device__ __forceinline__ void push_routing(const Block& block) {
  const World& world = block.world;
  const i64 greeting = greeting_offset(block, world.rank, blockIdx.x);
  ROLLED for (int local = own_warp(); local < world.node_size; local += kWarps) {
    const int rank = world.first_rank + local;
    if (rank == world.rank || is_masked(world, rank)) continue;
    const Parts parts(block, rank, rank + 1);
    ROLLED for (int byte = sizeof(Heading) + 16 * lane_id(); byte < parts.front + parts.counts;
                byte += 16 * kWarpSize) {
      const i64 offset = greeting + byte + (byte < parts.front ? 0 : parts.counts_at - parts.front);
      *at<uint4>(block.shared.regions[local], offset) = *at<uint4>(world.region, offset);
    }
  }
}

// Ends the sending half, once the block has settled its stores and met. For each rank of another
// node, one warp calls `put_all(rank)` first. Each rank starts with a different one.
template <class PutAll>
__device__ __forceinline__ void greet_everyone(const Block& block, PutAll put_all) {
  const World& world = block.world;
  tell_node(block, flag_offset(block, world.greeted, world.rank, blockIdx.x));
  if constexpr (Rail::kPresent) {
    ROLLED for (int number = own_warp(); number < world.ranks; number += kWarps) {
      const int rank = (world.rank + 1 + number) % world.ranks;
      if (block.in_node(rank) || is_masked(world, rank)) continue;
      if (!put_all(rank) || !post_greeting(block, rank, world.rank, rank, rank + 1)) return;
    }
  }
}

// Begins the receiving half, unless it returns false. The whole block calls it.
__device__ __forceinline__ bool hear_everyone(const Block& block) {
  const bool agreed = all_agree(block, [&](int source, int channel) {
    return await_flag(block, flag_offset(block, block.world.greeted, source, channel), source,
                      blockIdx.x == 0 && channel == 0);
  });
  ptx::fence_async_global();
  return agreed;
}

// Spreads `jobs` rows over the block's workers, and calls `work(job, span)` for this warp's shares.
// Rows are halved for as long as that leaves a worker at most `rounds` shares.
template <class Work>
__device__ __forceinline__ void for_each_share(const Block& block, Half half, int jobs, int rounds,
                                               Work work) {
  constexpr int kGrain = 512;
  int cuts = 0, size = whole_row(block).end;
  ROLLED while (jobs << cuts <= rounds * kWorkers / 2 && size > kGrain) {
    ++cuts;
    size = round_up(ceil_div(size, 2), kGrain);
  }
  for (int share = own_warp(); share < jobs << cuts; share = kWorkers + draw(block, half)) {
    const int job = share >> cuts, begin = (share - (job << cuts)) * size;
    const int end = min(begin + size, whole_row(block).end);
    if (begin == 0 || begin < end) work(job, Span{begin, end});
  }
}

// Counts the rows that the lanes have from `sender`, by the link that they crossed.
__device__ __forceinline__ void count_arrivals(const Block& block, u64& nvlink, u64& rail, bool has,
                                               int sender) {
  const bool crossed = has && block.call.pitch && sender != block.world.rank;
  count_lanes(nvlink, crossed && block.in_node(sender));
  if constexpr (Rail::kPresent) count_lanes(rail, crossed && !block.in_node(sender));
}

}  // namespace hep
