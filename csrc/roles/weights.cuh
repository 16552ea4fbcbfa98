// A low-latency combine that is given the sender's own weights first takes them to the experts'
// ranks, since those must sum a token's rows before a link. That is one more one-way trip. Lone
// rows need not wait for it: within a node their home weights them.
#pragma once

#include "roles/push.cuh"

namespace hep {

__device__ __forceinline__ int weight_bytes(const World& world, int tokens) {
  return round_up(4 * tokens * world.top_k, 16);
}

// Where every rank keeps the weights of this channel of `home`.
__device__ __forceinline__ i64 weights_offset(const Block& block, int home) {
  const i64 number = static_cast<i64>(home) * gridDim.x + blockIdx.x;
  return block.world.values + block.parity() +
         number * weight_bytes(block.world, block.world.channel_tokens);
}

// A token's weights, as bits.
__device__ __forceinline__ const u32* landed_weights(const Block& block, int home, int index) {
  return at<u32>(block.world.region, weights_offset(block, home)) + index * block.world.top_k;
}

// Sends this channel's weights to every rank. The whole block calls it.
__device__ __forceinline__ bool send_weights(const Block& block) {
  const World& world = block.world;
  const i64 offset = weights_offset(block, world.rank);
  const i64 flag = flag_offset(block, world.weighed, world.rank, blockIdx.x);
  const int tokens = block.tokens_in(blockIdx.x);
  const float* given =
      block.call.weights + static_cast<i64>(block.first_token(blockIdx.x)) * world.top_k;
  ROLLED for (int slot = threadIdx.x; slot < tokens * world.top_k; slot += kThreads) {
    const float weight = given[slot];
    ROLLED for (int local = 0; local < world.node_size; ++local) {
      at<float>(block.shared.regions[local], offset)[slot] = weight;
    }
  }
  __syncthreads();
  tell_node(block, flag);
  if constexpr (!Rail::kPresent) return true;

  const Rail rail = rail_of(block, blockIdx.x);
  bool ok = true;
  ROLLED for (int step = 1 + own_warp(); ok && step < world.ranks; step += kWarps) {
    const int rank = (world.rank + step) % world.ranks;
    if (block.in_node(rank) || is_masked(world, rank)) continue;
    ok = (!tokens || rail.put(block.watch, rank, offset, offset, weight_bytes(world, tokens))) &&
         rail.signal(block.watch, rank, flag, block.epoch());
  }
  return all_in_block(ok);
}

// Waits for a token's weights, and puts them in place of the slots that tag the worker's list. A
// rank that is in another call sends only its greeting, which ends the wait too: the call is then
// skipped, whatever its weights were.
__device__ __forceinline__ bool weigh_list(const Block& block, Worker& worker, int home,
                                           int index) {
  const World& world = block.world;
  const i64 flags = lane_id() == 0 ? world.weighed : world.greeted;
  const u64* word = at<u64>(world.region, flag_offset(block, flags, home, blockIdx.x));
  const bool ok =
      is_masked(world, home) || block.watch.until<Callers::whole_warp>(Step::greet, home, [&] {
        return __any_sync(kAllLanes, load_signal(block, word, home) == block.epoch());
      });
  __syncwarp();
  ptx::fence_async_global();
  ROLLED for (int place = lane_id(); place < worker.count; place += kWarpSize) {
    worker.tag(place) = landed_weights(block, home, index)[worker.tag(place)];
  }
  __syncwarp();
  return ok;
}

}  // namespace hep
