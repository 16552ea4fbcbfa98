// Fits a warp map to its call.
#pragma once

#include "common/items.cuh"
#include "common/progress.cuh"
#include "notify/layout.cuh"
#include "notify/route.cuh"

namespace hep {

// Two groups lie next to each other. This gives the lower one `warps` of the upper one's.
__device__ __forceinline__ WarpRole hand_down(WarpRole warp_map, Role lower, Role upper,
                                              int warps) {
  const int group = __ffs(__ballot_sync(kAllLanes, warp_map.role() == lower)) - 1;
  const int first = warp_map.group() + warps;
  if (warp_map.role() != upper || warps <= 0) return warp_map;
  return lane_id() < first ? warp_map.with(lower, group) : warp_map.with(upper, first);
}

// A cast keeps a staging warp busy for longer than its copies do, and leaves less to receive.
// Across nodes the rails hide some of that.
__device__ __forceinline__ WarpRole balance_dispatch(const Block& block, WarpRole warp_map) {
  const int warps = (!kBlockScaled ? 2 : is_nvfp4(block.args) ? 6 : 4) >> Transport::kPresent;
  return hand_down(warp_map, Role::stage, Role::receive, block.args.fp8 & kCast ? warps : 0);
}

// The work of a rank's sums in this channel, as rows read and written, going by a sample of its
// entries. To list an entry takes as long as to move some bytes.
__device__ __forceinline__ float rank_sum_work(const Block& block) {
  constexpr float kEntryBytes = 8192;
  const Route route(block);
  const Channel channel = route.channel(blockIdx.x);
  if (channel.entries < kWarpSize) return 0;
  u32 rows = 1;
  if (block.args.layout != kPlain) {
    const int* targets =
        route.targets(channel.first_entry + channel.entries / kWarpSize * lane_id());
    rows = 0;
    ROLLED for (int slot = 0; slot < block.comm.top_k; ++slot) { rows += targets[slot] >= 0; }
  }
  const u32 moved = rows == 1 && block.args.zero_copy ? 0 : rows + 1;
  const float extra = kEntryBytes / max(block.comm.hidden * kItemBytes, 4096);
  return channel.entries * (__reduce_add_sync(kAllLanes, moved) * (1.0f / kWarpSize) + extra);
}

// On one node a block's node sums follow its rank sums. The plan gives the rank sums their fewest
// warps, and they get more in proportion to their work: a rank with busy experts holds up all.
__device__ __forceinline__ WarpRole balance_combine(const Block& block, WarpRole warp_map) {
  constexpr int kFewestNodeWarps = 6;
  const DevComm& comm = block.comm;
  const float node = block.tokens_in(blockIdx.x) * (min(comm.top_k, comm.node_size) + 3.0f);
  const float share = node / (node + rank_sum_work(block) + 1);
  const int first = kWarps - max(kFewestNodeWarps, static_cast<int>(kWorkers * share + 0.5f));
  return hand_down(warp_map, Role::rank_sum, Role::node_sum, first - warp_map.group());
}

}  // namespace hep
