// Casts the items in a worker's slot to FP8, in place, with a scale for each 128.
#pragma once

#include "core/items.cuh"
#include "core/worker.cuh"

namespace hep {

constexpr int kScaleGroup = 128;
constexpr int kSlotItems = kSlotBytes / kItemBytes;

// The scales of one slot. Each half of the warp casts a group at a time, and its lanes take turns
// to keep the scale.
struct SlotScales {
  u32 early = 0, late = 0;

  __device__ void keep(int step, u32 scale) {
    if (step == lane_id() % 16) early = scale;
    if (step == lane_id() % 16 + 16) late = scale;
  }

  __device__ void store(u32* scales, int groups) const {
    const int group = 2 * (lane_id() % 16) + lane_id() / 16;
    if (group < groups) scales[group] = early;
    if (group + 32 < groups) scales[group + 32] = late;
  }
};

static_assert(kSlotItems % (2 * kScaleGroup) == 0 && kSlotItems <= 64 * kScaleGroup);

// The largest of each half-warp's values.
__device__ __forceinline__ u32 half_warp_max(u32 value) {
  const bool upper = lane_id() >= 16;
  const u32 low = __reduce_max_sync(kAllLanes, upper ? 0u : value);
  const u32 high = __reduce_max_sync(kAllLanes, upper ? value : 0u);
  return upper ? high : low;
}

__device__ __forceinline__ u32 scale_for(u32 largest, bool round_scale) {
  const float floored = __uint_as_float(max(largest, __float_as_uint(1e-4f)));
  const u32 scale = __float_as_uint(__fdiv_rn(floored, 448.0f));
  return round_scale ? (scale + 0x007fffffu) & 0x7f800000u : scale;
}

__device__ __forceinline__ SlotScales cast_slot(char* slot, int items, bool round_scale) {
  constexpr int kLaneItems = 8;
  SlotScales scales;
#pragma unroll 2
  for (int step = 0; step * kWarpSize * kLaneItems < items; ++step) {
    const int first = (step * kWarpSize + lane_id()) * kLaneItems;
    float values[kLaneItems];
#pragma unroll
    for (int item = 0; item < kLaneItems; item += kVectorItems)
      unpack_vector(*at<uint4>(slot, (first + item) * kItemBytes), values + item);

    // Magnitudes compare as integers, which lets a NaN win and reach the scale.
    u32 largest = 0;
#pragma unroll
    for (int item = 0; item < kLaneItems; ++item)
      if (first + item < items) largest = max(largest, __float_as_uint(values[item]) & 0x7fffffffu);
    const u32 scale = scale_for(half_warp_max(largest), round_scale);
    scales.keep(step, scale);

    const float factor = __frcp_rn(__uint_as_float(scale));
    u32 pairs[kLaneItems / 2];
#pragma unroll
    for (int pair = 0; pair < kLaneItems / 2; ++pair)
      pairs[pair] = ptx::pack_e4m3(__fmul_rn(values[2 * pair], factor),
                                   __fmul_rn(values[2 * pair + 1], factor));
    __syncwarp();  // Every lane has read the bytes that this overwrites.
    *at<uint2>(slot, first) = make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
  }
  return scales;
}

}  // namespace hep
