// Partial sums that travel as MXFP8, in the block-scaled build of a combine.
//
// Such a row is its codes and then its scales, as `WireFormat.of_fp8_sums` has it. A lane adds the
// same items of it as of any other row, so offsets here are those of a row that is not cast.
#pragma once

#include "common/block_cast.cuh"
#include "common/formats.cuh"
#include "common/stripes.cuh"

namespace hep {

// What is FP8 in a sum. A bias never is.
enum class Cast { nothing, operands, result };

class Fp8Rows {
 public:
  __device__ explicit Fp8Rows(const DevComm& comm)
      : first_scale(comm.hidden <= 8 ? 8 : round_up(comm.hidden, 16)) {}

  // Of `bytes` of a row, for the link model.
  static __device__ int wire_bytes(int bytes) {
    return bytes / kItemBytes + bytes / kItemBytes / kMxfp8Block;
  }

  // Starts to load the stripe from `start` on: its codes, and after them the vector with its
  // scales. `shared` is the lane's first vector of a stage.
  __device__ __forceinline__ void start_load(char* shared, const char* row, u32 start,
                                             u32 end) const {
    const u32 item = start / kItemBytes, own = 16 * lane_id();
    ptx::async_load_if(own < kStripeItems && (item + own) * kItemBytes < end, shared,
                       row + item + own);
    ptx::async_load_if(own == 0 && start < end, shared + kStripeItems,
                       row + (scale_of(item) & ~15u));
  }

  // Once those have landed. For each vector, a lane gets its codes, and in `z` their scale.
  __device__ __forceinline__ Stripe read(const char* shared, u32 start) const {
    const char* codes = shared - 16 * lane_id();
    const u8* scales =
        reinterpret_cast<const u8*>(codes) + kStripeItems + scale_of(start / kItemBytes) % 16;
    Stripe loaded;
    __syncwarp();  // Other lanes have loaded this one's codes, and will load over them.
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const u32 item = (vector * kWarpSize + lane_id()) * kVectorItems;
      const Codes own = *reinterpret_cast<const Codes*>(codes + item);
      loaded.vectors[vector] =
          make_uint4(own.words[0], own.words[kVectorItems / 8], scales[item / kMxfp8Block], 0);
    }
    __syncwarp();
    return loaded;
  }

  static __device__ __forceinline__ void add(StripeSum& sum, const Stripe& loaded) {
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const uint4 own = loaded.vectors[vector];
      const float scale = __uint_as_float(own.z << 23);
#pragma unroll
      for (int item = 0; item < kVectorItems; item += 2) {
        float codes[2];
        float16::unpack(ptx::widen_e4m3((item < 4 ? own.x : own.y) >> item % 4 * 8), codes);
        float* values = sum.values[vector] + item;
        values[0] = __fadd_rn(values[0], __fmul_rn(codes[0], scale));
        values[1] = __fadd_rn(values[1], __fmul_rn(codes[1], scale));
      }
    }
  }

  // All lanes call it together. The stripe begins at `start`.
  __device__ __forceinline__ void store(const Stripe& stripe, char* row, u32 start, u32 end) const {
    const u32 own = start + 16 * lane_id(), scales = block_scales(stripe, end - own);
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const u32 offset = own + vector * kVectorStep;
      float values[kRunItems] = {};
      unpack_vector(stripe.vectors[vector], values);
      const uint2 codes = cast_run(values, Mxfp8::factor_of(scales >> 16 * vector & 0xff));
      ptx::store_part_if<kVectorItems>(offset < end, row + offset / kItemBytes, codes);
    }
    // A block's first two lanes store a scale each, so that all leave together.
    const u32 vector = lane_id() % kBlockLanes, block = own - 16 * vector + vector * kVectorStep;
    ptx::store_part_if<1>(vector < kStripeVectors && block < end,
                          row + scale_of(block / kItemBytes),
                          make_uint2(scales >> 16 * (vector & 1), 0));
  }

 private:
  static constexpr int kBlockLanes = kMxfp8Block / kVectorItems;
  static constexpr u32 kStripeItems = kStripeBytes / kItemBytes;
  static_assert(kStripeVectors == 2);

  struct alignas(kVectorItems) Codes {
    u32 words[kVectorItems / 4];
  };

  __device__ u32 scale_of(u32 item) const { return first_scale + item / kMxfp8Block; }

  // Those of the lane's two vectors, in a half each, so that they share their shuffles. The row has
  // `bytes` from the first on.
  static __device__ __forceinline__ u32 block_scales(const Stripe& stripe, int bytes) {
    u32 scales = 0;
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const uint4 within = first_bytes(stripe.vectors[vector], bytes - vector * kVectorStep);
      scales |= Mxfp8::scale_for(largest_item(larger_items(within))) << 16 * vector;
    }
#pragma unroll
    for (int flip = 1; flip < kBlockLanes; flip *= 2)
      scales = ptx::larger_f16(  // Small integers are in order as float16 too.
          scales, __shfl_xor_sync(kAllLanes, scales, flip));
    return scales;
  }

  // And zeros after them.
  static __device__ __forceinline__ uint4 first_bytes(uint4 vector, int bytes) {
    const auto mask = [&](int first) {
      if (!HEP_UNALIGNED) return bytes > 0 ? ~0u : 0u;
      return bytes >= first + 4 ? ~0u : bytes > first ? 0xffffu : 0u;
    };
    return make_uint4(vector.x & mask(0), vector.y & mask(4), vector.z & mask(8),
                      vector.w & mask(12));
  }

  int first_scale;
};

}  // namespace hep
