// A low-latency combine that is given the sender's own weights first takes them to the experts'
// ranks, since those must sum a token's rows before a link. That is one more one-way trip.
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

__device__ __forceinline__ const float* landed_weights(const Block& block, int home, int index) {
  return at<float>(block.world.region, weights_offset(block, home)) + index * block.world.top_k;
}

// A warp sends this channel's weights to `rank`.
__device__ __forceinline__ bool send_weights(const Block& block, int rank) {
  const World& world = block.world;
  if (is_masked(world, rank)) return true;
  const i64 offset = weights_offset(block, world.rank);
  const i64 flag = flag_offset(block, world.weighed, world.rank, blockIdx.x);
  const int bytes = weight_bytes(world, block.tokens_in(blockIdx.x));
  if (Rail::kPresent && !block.in_node(rank)) {
    const Rail rail = rail_of(block, blockIdx.x);
    return (!bytes || rail.put(block.watch, rank, offset, offset, bytes)) &&
           rail.signal(block.watch, rank, flag, block.epoch());
  }
  const int local = rank - world.first_rank;
  copy_units<uint4, 2>(block.shared.regions[local] + offset, world.region + offset, bytes);
  __syncwarp();
  if (lane_id() == 0) set_flag(block, local, flag);
  return true;
}

// The whole block calls it. A rank that is in another call sends only its greeting, which ends the
// wait too: the call is then skipped, whatever its weights were.
__device__ __forceinline__ bool trade_weights(const Block& block) {
  const World& world = block.world;
  const float* given =
      block.call.weights + static_cast<i64>(block.first_token(blockIdx.x)) * world.top_k;
  float* own = at<float>(world.region, weights_offset(block, world.rank));
  ROLLED for (int slot = threadIdx.x; slot < block.tokens_in(blockIdx.x) * world.top_k;
              slot += kThreads) {
    own[slot] = given[slot];
  }
  __syncthreads();

  bool ok = true;
  ROLLED for (int step = 1 + own_warp(); ok && step < world.ranks; step += kWarps) {
    ok = send_weights(block, (world.rank + step) % world.ranks);
  }
  ROLLED for (int rank = threadIdx.x; ok && rank < world.ranks; rank += kThreads) {
    const auto has_set = [&](i64 flags) {
      const u64* word = at<u64>(world.region, flag_offset(block, flags, rank, blockIdx.x));
      return load_signal(block, word, rank) == block.epoch();
    };
    ok = rank == world.rank || is_masked(world, rank) || block.watch.until(Step::greet, rank, [&] {
      return has_set(world.weighed) || has_set(world.greeted);
    });
  }
  ptx::fence_async_global();
  return all_in_block(ok);
}

}  // namespace hep
