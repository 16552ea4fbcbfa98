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
  struct alignas(kVectorItems) Codes {
    u32 words[kVectorItems / 4];
  };

  // A lane's part of a stripe, by vector.
  struct Loaded {
    Codes codes[kStripeVectors];
    u32 scales[kStripeVectors];
  };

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
    const u32 item = start / kItemBytes, own = item + 16 * lane_id();
    const bool wanted = 16 * lane_id() < kStripeItems && own < end / kItemBytes;
    ptx::async_load_if(wanted, shared, row + own);
    ptx::async_load_if(wanted && lane_id() == 0, shared + kStripeItems,
                       row + (scale_of(item) & ~15u));
  }

  // Once those have landed.
  __device__ __forceinline__ Loaded read(const char* shared, u32 start) const {
    const char* codes = shared - 16 * lane_id();
    const u8* scales =
        reinterpret_cast<const u8*>(codes) + kStripeItems + scale_of(start / kItemBytes) % 16;
    Loaded loaded;
    __syncwarp();  // Other lanes have loaded this one's codes, and will load over them.
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const u32 item = (vector * kWarpSize + lane_id()) * kVectorItems;
      loaded.codes[vector] = *reinterpret_cast<const Codes*>(codes + item);
      loaded.scales[vector] = scales[item / kMxfp8Block];
    }
    __syncwarp();
    return loaded;
  }

  // All lanes call it together. A code times its scale is exact unless it overflows, so a fused
  // multiply-add gives the same bits in all other cases.
  static __device__ __forceinline__ void add(StripeSum& sum, const Loaded& loaded) {
    constexpr u32 kLargestSafeScale = 246;  // 448 * 2^119 is finite.
    const bool may_overflow = max(loaded.scales[0], loaded.scales[1]) > kLargestSafeScale;
    const auto add_each = [&](auto next) {
#pragma unroll
      for (int vector = 0; vector < kStripeVectors; ++vector) {
        const float scale = __uint_as_float(loaded.scales[vector] << 23);
        float codes[kVectorItems];
#pragma unroll
        for (int word = 0; word < kVectorItems / 4; ++word) {
          const uint2 halves = ptx::widen_e4m3(loaded.codes[vector].words[word]);
          float16::unpack(halves.x, codes + 4 * word);
          float16::unpack(halves.y, codes + 4 * word + 2);
        }
#pragma unroll
        for (int item = 0; item < kVectorItems; ++item)
          sum.values[vector][item] = next(codes[item], scale, sum.values[vector][item]);
      }
    };
    if (rarely(__any_sync(kAllLanes, may_overflow)))
      add_each([](float code, float scale, float total) {
        return __fadd_rn(total, __fmul_rn(code, scale));
      });
    else
      add_each([](float code, float scale, float total) { return __fmaf_rn(code, scale, total); });
  }

  // All lanes call it together. The stripe begins at `start`.
  __device__ __forceinline__ void store(const Stripe& stripe, char* row, u32 start, u32 end) const {
    const u32 own = start + 16 * lane_id();
    float largest[kStripeVectors];
    u32 scales[kStripeVectors];
    find_largest(stripe, end - own, largest);
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const u32 offset = own + vector * kVectorStep;
      scales[vector] = Mxfp8::scale_for(__float_as_uint(largest[vector]) & 0x7fffffffu);
      float values[kRunItems] = {};
      unpack_vector(stripe.vectors[vector], values);
      ptx::store_part_if<kVectorItems>(offset < end, row + offset / kItemBytes,
                                       cast_run(values, Mxfp8::factor_of(scales[vector])));
    }
    // A block's first two lanes store a scale each, so that all leave together.
    const u32 vector = lane_id() % kBlockLanes, block = own - 16 * vector + vector * kVectorStep;
    ptx::store_part_if<1>(vector < kStripeVectors && block < end,
                          row + scale_of(block / kItemBytes),
                          make_uint2(vector ? scales[1] : scales[0], 0));
  }

 private:
  static constexpr int kBlockLanes = kMxfp8Block / kVectorItems;
  static constexpr u32 kStripeItems = kStripeBytes / kItemBytes;
  static_assert(kStripeVectors == 2);

  __device__ u32 scale_of(u32 item) const { return first_scale + item / kMxfp8Block; }

  // Of the blocks of the lane's two vectors, with any sign. The row has `bytes` from the first on.
  static __device__ __forceinline__ void find_largest(const Stripe& stripe, int bytes,
                                                      float* largest) {
    const u32 first = larger_items(first_bytes(stripe.vectors[0], bytes));
    const u32 second = larger_items(first_bytes(stripe.vectors[1], bytes - kVectorStep));
    const auto over_block = [](u32 word) {
#pragma unroll
      for (int flip = 1; flip < kBlockLanes; flip *= 2)
        word = Item::larger(word, __shfl_xor_sync(kAllLanes, word, flip));
      return word;
    };
    if constexpr (Item::kPerWord == 2) {
      // With a half of a word each, the vectors share their shuffles.
      Item::unpack(over_block(Item::larger(__byte_perm(first, second, 0x5410),
                                           __byte_perm(first, second, 0x7632))),
                   largest);
    } else {
      Item::unpack(over_block(first), largest);
      Item::unpack(over_block(second), largest + 1);
    }
  }

  // And zeros after them. Only an unaligned row can end within a block.
  static __device__ __forceinline__ uint4 first_bytes(uint4 vector, int bytes) {
    if (!HEP_UNALIGNED) return vector;
    const auto mask = [&](int first) {
      return bytes >= first + 4 ? ~0u : bytes > first ? 0xffffu : 0u;
    };
    return make_uint4(vector.x & mask(0), vector.y & mask(4), vector.z & mask(8),
                      vector.w & mask(12));
  }

  int first_scale;
};

}  // namespace hep
