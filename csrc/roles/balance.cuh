// Fits a combine's crew to its routing.
#pragma once

#include "core/crew.cuh"
#include "route/route.cuh"

namespace hep {

// The rows that a rank's sums read and write in this channel, going by a sample of its entries.
__device__ __forceinline__ float rank_sum_rows(const Block& block) {
  const Route route(block);
  const Channel channel = route.channel(blockIdx.x);
  if (channel.entries < kWarpSize) return 0;
  u32 rows = 1;
  if (block.call.layout != kPlain) {
    const int* targets =
        route.targets(channel.first_entry + channel.entries / kWarpSize * lane_id());
    rows = 0;
    ROLLED for (int slot = 0; slot < block.world.top_k; ++slot) { rows += targets[slot] >= 0; }
  }
  const u32 moved = rows == 1 && block.call.lends ? 0 : rows + 1;
  return channel.entries * (1.0f / kWarpSize) * __reduce_add_sync(kAllLanes, moved);
}

// On one node a block's node sums follow its rank sums. Where the experts are busy, which holds up
// all ranks, some warps change from the one team to the other.
__device__ __forceinline__ Duty balance(const Block& block, Duty crew) {
  constexpr int kFewest = 6;
  const World& world = block.world;
  const float gathered = block.tokens_in(blockIdx.x) * (min(world.top_k, world.node_size) + 1.0f);
  const float share = gathered / (gathered + rank_sum_rows(block) + 1);
  const int first = kWarps - max(kFewest, static_cast<int>(kWorkers * share) + 1);
  const int summers = __ffs(__ballot_sync(kAllLanes, crew.role() == Role::rank_sum)) - 1;
  if (crew.role() != Role::node_sum || first <= crew.team()) return crew;
  return lane_id() < first ? crew.with(Role::rank_sum, summers) : crew.with(Role::node_sum, first);
}

}  // namespace hep
