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

  // All lanes call it together.
  __device__ __forceinline__ void store(const Stripe& stripe, char* row, u32 offset,
                                        int bytes) const {
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const int step = vector * kVectorStep;
      float values[kRunItems] = {};
      unpack_vector(stripe.vectors[vector], values);
      const Mxfp8Scale scale(largest_in_block(values, bytes - step));
      const uint2 codes = cast_run(values, scale.factor);
      const u32 item = (offset + step) / kItemBytes;
      if (step >= bytes) continue;
      Codes own{codes.x};
      if constexpr (kVectorItems == kRunItems) own.words[1] = codes.y;
      *at<Codes>(row, item) = own;
      if (lane_id() % kBlockLanes == 0) *at<u8>(row, scale_of(item)) = scale.bits;
    }
  }

 private:
  static constexpr int kBlockLanes = kMxfp8Block / kVectorItems;
  static constexpr u32 kStripeItems = kStripeBytes / kItemBytes;
  static_assert(!kBlockScaled || kStripeItems <= 16 * kMxfp8Block);

  struct alignas(kVectorItems) Codes {
    u32 words[kVectorItems / 4];
  };

  __device__ u32 scale_of(u32 item) const { return first_scale + item / kMxfp8Block; }

  // As bits, so that a NaN wins. The row has `bytes` from the lane's `values` on.
  static __device__ __forceinline__ u32 largest_in_block(const float* values, int bytes) {
    u32 largest = 0;
#pragma unroll
    for (int item = 0; item < kVectorItems; ++item)
      if (HEP_UNALIGNED * item * kItemBytes < bytes)
        largest = max(largest, __float_as_uint(values[item]) & 0x7fffffffu);
#pragma unroll
    for (int flip = 1; flip < kBlockLanes; flip *= 2)
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, flip));
    return largest;
  }

  int first_scale;
};

}  // namespace hep
