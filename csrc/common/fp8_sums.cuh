// Partial sums that travel as MXFP8, in the block-scaled build of a combine.
//
// Such a row is its codes and then its scales, as `WireFormat.of_fp8_sums` has it. A lane has the
// same items of it as of any other row, so offsets and sizes here are those of a row that is not
// cast.
#pragma once

#include "common/block_cast.cuh"
#include "common/formats.cuh"
#include "common/stripes.cuh"

namespace hep {

// What is FP8 in a sum. A bias never is.
enum class Cast { nothing, operands, result };

class Fp8Rows {
 public:
  __device__ explicit Fp8Rows(const DevComm& comm) : first_scale(round_up(comm.hidden, 8)) {}

  // Of `bytes` of a row, for the link model.
  static __device__ int wire_bytes(int bytes) {
    return bytes / kItemBytes + bytes / kItemBytes / kMxfp8Block;
  }

  // In place of each vector, a lane gets its codes, and in `z` the word that holds their scale.
  __device__ __forceinline__ void start_load(char* shared, const char* row, u32 offset,
                                             int bytes) const {
#pragma unroll
    for (int step = 0; step < kStripeBytes; step += kVectorStep) {
      const u32 item = (offset + step) / kItemBytes;
      ptx::async_load_part_if<kVectorItems>(step < bytes, shared + step, row + item);
      ptx::async_load_part_if<4>(step < bytes, shared + step + 8,
                                 row + first_scale + item / (4 * kMxfp8Block) * 4);
    }
  }

  static __device__ __forceinline__ void add(StripeSum& sum, const Stripe& loaded) {
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const uint4 own = loaded.vectors[vector];
      const float scale = __uint_as_float((own.z >> lane_id() / kBlockLanes % 4 * 8 & 0xff) << 23);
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
      if constexpr (kVectorItems == kRunItems)
        *at<uint2>(row, item) = codes;
      else
        *at<u32>(row, item) = codes.x;
      if (lane_id() % kBlockLanes == 0) at<u8>(row, first_scale)[item / kMxfp8Block] = scale.bits;
    }
  }

 private:
  static constexpr int kBlockLanes = kMxfp8Block / kVectorItems;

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
