// The item types of a row, as conversions between a 32-bit word and floats. `larger` gives,
// for each item of two words, the larger magnitude or a NaN, with any sign.
#pragma once

#include "common/ptx.cuh"

namespace hep {

struct bfloat16 {
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ void unpack(u32 word, float* values) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000u);
  }
  static __device__ __forceinline__ u32 pack(const float* values) {
    return ptx::pack_bf16(values[0], values[1]);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) { return ptx::larger_bf16(a, b); }
};

struct float16 {
  static constexpr int kPerWord = 2;
  static __device__ __forceinline__ void unpack(u32 word, float* values) {
    values[0] = ptx::unpack_f16(word & 0xffffu);
    values[1] = ptx::unpack_f16(word >> 16);
  }
  static __device__ __forceinline__ u32 pack(const float* values) {
    return ptx::pack_f16(values[0], values[1]);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) { return ptx::larger_f16(a, b); }
};

struct float32 {
  static constexpr int kPerWord = 1;
  static __device__ __forceinline__ void unpack(u32 word, float* values) {
    values[0] = __uint_as_float(word);
  }
  static __device__ __forceinline__ u32 pack(const float* values) {
    return __float_as_uint(values[0]);
  }
  static __device__ __forceinline__ u32 larger(u32 a, u32 b) { return ptx::larger_f32(a, b); }
};

using Item = HEP_ITEM;
constexpr int kItemBytes = 4 / Item::kPerWord;
constexpr int kVectorItems = 16 / kItemBytes;

__device__ __forceinline__ void unpack_vector(uint4 vector, float* values) {
  Item::unpack(vector.x, values);
  Item::unpack(vector.y, values + Item::kPerWord);
  Item::unpack(vector.z, values + 2 * Item::kPerWord);
  Item::unpack(vector.w, values + 3 * Item::kPerWord);
}

__device__ __forceinline__ uint4 pack_vector(const float* values) {
  return make_uint4(Item::pack(values), Item::pack(values + Item::kPerWord),
                    Item::pack(values + 2 * Item::kPerWord),
                    Item::pack(values + 3 * Item::kPerWord));
}

}  // namespace hep
