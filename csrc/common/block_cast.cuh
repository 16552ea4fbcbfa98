// Casts the items in a worker's slot to MXFP8 or NVFP4, in place.
//
// A lane has a run of 16 items at a time: a block of NVFP4, or half of one of MXFP8.
#pragma once

#include "common/quantize.cuh"

namespace hep {

// A word whose items have the larger magnitudes of a vector's words.
__device__ __forceinline__ u32 larger_items(uint4 vector) {
  return Item::larger(Item::larger(vector.x, vector.y), Item::larger(vector.z, vector.w));
}

// The bits of a word's largest magnitude, as a float. A NaN wins.
__device__ __forceinline__ u32 largest_item(u32 word) {
  if constexpr (Item::kPerWord == 2) word = Item::larger(word, __byte_perm(word, 0, 0x1032));
  float items[Item::kPerWord];
  Item::unpack(word, items);
  return __float_as_uint(items[0]) & 0x7fffffffu;
}

struct ItemRun {
  static constexpr int kItems = 16, kVectors = kItems / kVectorItems;
  float values[kItems];
  u32 largest;

  __device__ __forceinline__ void read(const char* first) {
    u32 word = 0;
#pragma unroll
    for (int number = 0; number < kVectors; ++number) {
      const uint4 vector = reinterpret_cast<const uint4*>(first)[number];
      unpack_vector(vector, values + number * kVectorItems);
      word = number ? Item::larger(word, larger_items(vector)) : larger_items(vector);
    }
    largest = largest_item(word);
  }
};

struct Mxfp8 {
  static constexpr int kBlockItems = kMxfp8Block, kItemBits = 8;
  using Codes = uint4;

  // From the bits of a block's `largest` magnitude, with which it ascends: the least power of two,
  // as E8M0, that brings the block within 448.
  static __device__ __forceinline__ u32 scale_for(u32 largest) {
    if (largest >= 0x7f800000u) return largest == 0x7f800000u ? 254 : 255;
    // 448 is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent.
    return max((largest + 0x001fffffu) >> 23, 8u) - 8;
  }

  // For a block's values. The lowest scale flushes them to zero.
  static __device__ __forceinline__ float factor_of(u32 scale) {
    if (scale >= 254) return __uint_as_float(scale == 254 ? 0x00400000u : 0x7fffffffu);
    return __uint_as_float((scale ? 254 - scale : 127) << 23);
  }

  // Gives the block's scale.
  __device__ __forceinline__ u32 cast(const ItemRun& run, Codes& codes) const {
    const u32 scale = scale_for(max(run.largest, __shfl_xor_sync(kAllLanes, run.largest, 1)));
    const uint2 low = cast_run(run.values, factor_of(scale));
    const uint2 high = cast_run(run.values + kRunItems, factor_of(scale));
    codes = make_uint4(low.x, low.y, high.x, high.y);
    return scale;
  }
};

struct Nvfp4 {
  static constexpr int kBlockItems = kNvfp4Block, kItemBits = 4;
  using Codes = uint2;
  float global_scale, inverse;

  __device__ explicit Nvfp4(float global_scale)
      : global_scale(global_scale), inverse(__frcp_rn(global_scale)) {}

  // Gives the block's scale, as E4M3 from 2^-6 up.
  __device__ __forceinline__ u32 cast(const ItemRun& run, Codes& codes) const {
    const float wanted = __fdiv_rn(__fdiv_rn(__uint_as_float(run.largest), 6.0f), global_scale);
    const u32 scale = max(u32{ptx::pack_e4m3(wanted, 0.0f)}, 8u);
    const float factor = __fdiv_rn(inverse, ptx::unpack_f16(ptx::widen_e4m3(scale).x));
    codes = make_uint2(pack_e2m1(run.values, factor), pack_e2m1(run.values + 8, factor));
    return scale;
  }

 private:
  // Hopper cannot convert to E2M1. Its magnitudes step by 0.5 up to 2, by 1 up to 4 and by 2 up to
  // 6, so a code is the sum of three ramps. Adding each to 2^23 rounds it to nearest even, and
  // leaves the code in the lowest bits. The ramps make 0 of a NaN.
  static __device__ __forceinline__ u32 pack_e2m1(const float* values, float factor) {
    u32 magnitudes = 0, signs = 0;
#pragma unroll
    for (int item = 7; item >= 0; --item) {
      const float size = fabsf(__fmul_rn(values[item], factor));
      float code = __fmaf_rn(ptx::ramp(size, 0.5f, 0.0f), 4.0f, 0x1p23f);
      code = __fmaf_rn(ptx::ramp(size, 0.5f, -1.0f), 2.0f, code);
      code = __fadd_rn(ptx::ramp(size, 0.5f, -2.0f), code);
      magnitudes = magnitudes * 16 + __float_as_uint(code);
      signs = signs << 4 | __float_as_uint(values[item]) >> 28;
    }
    // The exponents of 2^23 have not left the word for the first two items.
    return (magnitudes - 17 * __float_as_uint(0x1p23f)) | (signs & 0x88888888u);
  }
};

// Writes whole words of `scales`, with zeros after the last. Unrolled, NVFP4's loop is slower.
template <class Format>
__device__ __forceinline__ void cast_blocks(Format format, char* slot, int items, u8* scales) {
  fill_last_group(slot, items);
  const int end = round_up<u32>(items, 4 * Format::kBlockItems);
  ROLLED for (int base = 0; base < items; base += kWarpSize * ItemRun::kItems) {
    const u32 item = base + lane_id() * ItemRun::kItems, block = item / Format::kBlockItems;
    // Lanes past the end read the last items, and write nothing.
    ItemRun run;
    run.read(slot + min(item, u32(end - ItemRun::kItems)) * kItemBytes);
    __syncwarp();  // Every lane has read the bytes that this overwrites.
    typename Format::Codes codes;
    const u32 scale = format.cast(run, codes);
    if (item >= end) continue;
    *at<typename Format::Codes>(slot, item * Format::kItemBits / 8) = codes;
    if (item % Format::kBlockItems == 0) scales[block] = item < items ? scale : 0;
  }
}

}  // namespace hep
