// Stripes: the pieces in which a warp adds rows. Each lane loads, adds and stores its own vectors
// of a stripe, so the lanes never wait for each other.
#pragma once

#include "common/copy.cuh"
#include "common/items.cuh"

namespace hep {

constexpr int kStripeVectors = 2, kVectorStep = 16 * kWarpSize;
constexpr int kStripeBytes = kStripeVectors * kVectorStep;

// In a row that is unaligned, a lane moves its vectors in halves of words.
__device__ __forceinline__ uint4 load_halves(const char* from, int bytes) {
  u32 words[4] = {};
#pragma unroll
  for (int half = 0; half < 8; ++half)
    if (2 * half < bytes)
      words[half / 2] |= u32{reinterpret_cast<const u16*>(from)[half]} << half % 2 * 16;
  return make_uint4(words[0], words[1], words[2], words[3]);
}

__device__ __forceinline__ void store_halves(char* to, int bytes, uint4 vector) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int half = 0; half < 8; ++half)
    if (2 * half < bytes) at<u16>(to, 0)[half] = words[half / 2] >> half % 2 * 16;
}

// Addresses are those of the lane's first vector, and `bytes` is what the row has from there on.
struct Stripe {
  uint4 vectors[kStripeVectors];

  static __device__ __forceinline__ void start_load(char* shared, const char* from, int bytes) {
#pragma unroll
    for (int step = 0; step < kStripeBytes; step += kVectorStep) {
      if (is_unaligned(from, bytes))
        *at<uint4>(shared, step) = load_halves(from + step, bytes - step);
      else
        ptx::async_load_if(step < bytes, shared + step, from + step);
    }
  }

  // Past the end of a row it reads what nobody will use.
  static __device__ __forceinline__ Stripe read(const char* shared) {
    Stripe stripe;
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector)
      stripe.vectors[vector] = *reinterpret_cast<const uint4*>(shared + vector * kVectorStep);
    return stripe;
  }

  __device__ __forceinline__ void store(char* to, int bytes) const {
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      const int step = vector * kVectorStep;
      if (is_unaligned(to, bytes))
        store_halves(to + step, bytes - step, vectors[vector]);
      else
        ptx::store_if(step < bytes, to + step, vectors[vector]);
    }
  }
};

struct StripeSum {
  float values[kStripeVectors][kVectorItems] = {};

  static __device__ __forceinline__ StripeSum weighted(const Stripe& stripe, float weight) {
    StripeSum sum;
    sum.update(stripe, [&](float, float item) { return __fmul_rn(item, weight); });
    return sum;
  }

  __device__ __forceinline__ void add(const Stripe& stripe) {
    update(stripe, [](float sum, float item) { return __fadd_rn(sum, item); });
  }

  __device__ __forceinline__ void add_weighted(const Stripe& stripe, float weight) {
    update(stripe, [&](float sum, float item) { return __fadd_rn(sum, __fmul_rn(item, weight)); });
  }

  __device__ __forceinline__ Stripe rounded() const {
    Stripe stripe;
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector)
      stripe.vectors[vector] = pack_vector(values[vector]);
    return stripe;
  }

 private:
  template <class Next>
  __device__ __forceinline__ void update(const Stripe& stripe, Next next) {
#pragma unroll
    for (int vector = 0; vector < kStripeVectors; ++vector) {
      float items[kVectorItems];
      unpack_vector(stripe.vectors[vector], items);
#pragma unroll
      for (int item = 0; item < kVectorItems; ++item)
        values[vector][item] = next(values[vector][item], items[item]);
    }
  }
};

}  // namespace hep
