// Casts the items in a worker's slot to FP8, in place, with a scale for each 128.
#pragma once

#include "common/copy.cuh"
#include "common/items.cuh"

namespace hep {

// A few lanes share a group, each with several runs of it, so that one division serves many items.
constexpr int kGroupLanes = 4, kRunItems = 8;
constexpr int kLaneRuns = kScaleGroup / (kGroupLanes * kRunItems);
constexpr int kStepItems = kWarpSize / kGroupLanes * kScaleGroup;

__device__ __forceinline__ u32 group_max(u32 value) {
#pragma unroll
  for (int flip = 1; flip < kGroupLanes; flip *= 2)
    value = max(value, __shfl_xor_sync(kAllLanes, value, flip));
  return value;
}

__device__ __forceinline__ u32 scale_for(u32 largest, bool round_scale) {
  const float floored = __uint_as_float(max(largest, __float_as_uint(1e-4f)));
  const u32 scale = __float_as_uint(__fdiv_rn(floored, 448.0f));
  return round_scale ? (scale + 0x007fffffu) & 0x7f800000u : scale;
}

__device__ __forceinline__ uint2 cast_run(const float* values, float factor) {
  u32 pairs[kRunItems / 2];
#pragma unroll
  for (int pair = 0; pair < kRunItems / 2; ++pair)
    pairs[pair] = ptx::pack_e4m3(__fmul_rn(values[2 * pair], factor),
                                 __fmul_rn(values[2 * pair + 1], factor));
  return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

// A short last group is filled up with zeros.
__device__ __forceinline__ void fill_last_group(char* slot, int items) {
  if (rarely(items % kScaleGroup)) {
    ROLLED for (int byte = items * kItemBytes + 2 * lane_id();
                byte < round_up(items, kScaleGroup) * kItemBytes; byte += 2 * kWarpSize) {
      *at<u16>(slot, byte) = 0;
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void cast_slot(char* slot, int items, bool round_scale, u32* scales) {
  fill_last_group(slot, items);
  ROLLED for (int base = 0; base < items; base += kStepItems) {
    // Lanes past the last group repeat its work.
    const int group = min(base + lane_id() / kGroupLanes * kScaleGroup, (items - 1) & -kScaleGroup);
    const auto first_of = [&](int run) {
      return group + (run * kGroupLanes + lane_id() % kGroupLanes) * kRunItems;
    };
    float values[kLaneRuns][kRunItems];
    u32 largest = 0;
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run) {
#pragma unroll
      for (int item = 0; item < kRunItems; item += kVectorItems)
        unpack_vector(*at<uint4>(slot, (first_of(run) + item) * kItemBytes), values[run] + item);
      // Magnitudes compare as integers, which lets a NaN win and reach the scale.
#pragma unroll
      for (float value : values[run]) largest = max(largest, __float_as_uint(value) & 0x7fffffffu);
    }
    const u32 scale = scale_for(group_max(largest), round_scale);
    if (lane_id() % kGroupLanes == 0) scales[group / kScaleGroup] = scale;

    const float factor = __frcp_rn(__uint_as_float(scale));
    __syncwarp();  // Every lane has read the bytes that this overwrites.
#pragma unroll
    for (int run = 0; run < kLaneRuns; ++run)
      *at<uint2>(slot, first_of(run)) = cast_run(values[run], factor);
  }
}

}  // namespace hep
