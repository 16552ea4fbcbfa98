// Stands in for csrc/common/ptx.cuh, wrapper for wrapper. Scopes and proxy fences have no effect
// here.
#pragma once

#include "common/types.cuh"
#include "emulator.h"

namespace hep::ptx {

inline char* dynamic_shared() { return emulator::place->shared; }

inline u32 shared_address(const void* pointer) {
  return emulator::shared_offset(pointer, 0, 1, "shared_address");
}

inline bool elect() { return __shfl_sync(kAllLanes, 0, 0) == lane_id(); }

using emulator::now_ns;

inline void pause() { emulator::poll(); }

// ---- Words in global memory that others poll

inline u64 load_relaxed(const u64* word) {
  const u64 value = *static_cast<const volatile u64*>(word);
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  return value;
}

inline void store_relaxed(u64* word, u64 value) {
  __atomic_thread_fence(__ATOMIC_RELEASE);
  if (*word != value) emulator::progress();
  *static_cast<volatile u64*>(word) = value;
}

template <Scope>
inline u64 load_acquire(const u64* word) {
  return load_relaxed(word);
}

template <Scope>
inline void store_release(u64* word, u64 value) {
  store_relaxed(word, value);
}

template <Scope>
inline void fence() {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

// ---- Words in shared memory that other warps of the block poll

inline u32 load_acquire_block(const u32* word) {
  emulator::shared_offset(word, 4, 4, "load_acquire_block");
  return *word;
}

inline void store_release_block(u32* word, u32 value) {
  emulator::shared_offset(word, 4, 4, "store_release_block");
  if (*word != value) emulator::progress();
  *word = value;
}

inline u32 uniform(u32 value) {
  if (__shfl_sync(kAllLanes, value, 0) != value) emulator::die("the lanes' values differ");
  return value;
}

// ---- Bulk copies

using emulator::barrier_expect;
using emulator::barrier_init;
using emulator::barrier_test;
using emulator::bulk_commit;
using emulator::bulk_wait_read;
using emulator::bulk_wait_written;

inline u64 cache_policy(bool once) { return once; }

inline void bulk_load(void* shared, const void* global, u32 bytes, u64* barrier, u64) {
  emulator::bulk_load(shared, global, bytes, barrier);
}

inline void prefetch(const void*) {}
inline void bulk_prefetch(const void*, u32) {}

inline void bulk_store(void* global, const void* shared, u32 bytes, u64) {
  emulator::bulk_store(global, shared, bytes);
}

inline void fence_async_shared() {}
inline void fence_async_global() {}

// ---- A thread's own vectors

using emulator::async_commit;

inline void async_load_if(bool wanted, void* shared, const void* global) {
  if (wanted) emulator::async_load(shared, global);
}

template <int pending>
inline void async_wait() {
  emulator::async_wait(pending);
}

template <int bytes>
inline void store_part_if(bool wanted, void* global, uint2 words) {
  if (!wanted) return;
  if (reinterpret_cast<u64>(global) % bytes)
    emulator::die("store_part_if to the unaligned %p", global);
  __builtin_memcpy(global, &words, bytes);
}

inline void store_if(bool wanted, void* global, uint4 vector) {
  if (!wanted) return;
  if (reinterpret_cast<u64>(global) % 16) emulator::die("store_if to the unaligned %p", global);
  *static_cast<uint4*>(global) = vector;
}

// ---- Conversions

inline u32 to_bf16(float value) {
  const u32 word = __float_as_uint(value);
  return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

// Rounds a magnitude to the code of a small float, with no check for overflow.
template <int mantissa_bits, int bias>
inline u32 narrow(float magnitude) {
  constexpr int dropped = 23 - mantissa_bits;
  const u32 word = __float_as_uint(magnitude);
  if (word >> 23 <= 127 - bias) return lrintf(magnitude * (1 << (bias - 1 + mantissa_bits)));
  const u32 rounded = (word + (1u << (dropped - 1)) - 1 + (word >> dropped & 1)) >> dropped;
  return rounded - ((127 - bias) << mantissa_bits);
}

inline u32 to_f16(float value) {
  if (value != value) return 0x7fff;
  return (signbit(value) ? 0x8000 : 0) | min(narrow<10, 15>(fabsf(value)), 0x7c00u);
}

inline u32 to_e4m3(float value) {
  if (value != value) return 0x7f;
  return (signbit(value) ? 0x80 : 0) | min(narrow<3, 7>(fabsf(value)), 0x7eu);
}

inline u32 pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
inline u32 pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }
inline u16 pack_e4m3(float low, float high) { return to_e4m3(low) | to_e4m3(high) << 8; }

inline float unpack_f16(u16 half) {
  const u32 shifted = (half & 0x7fffu) << 13;
  const bool finite = (half & 0x7c00) != 0x7c00;
  const float magnitude =
      finite ? __uint_as_float(shifted) * 0x1p112f : __uint_as_float(shifted | 0x7f800000);
  return half & 0x8000 ? -magnitude : magnitude;
}

inline u32 e4m3_to_f16(u32 code) {
  if ((code & 0x7f) == 0x7f) return 0x7fff;
  return to_f16(unpack_f16((code & 0x80) << 8 | (code & 0x7f) << 7) * 256);
}

inline uint2 widen_e4m3(u32 codes) {
  const auto pair = [](u32 two) {
    return e4m3_to_f16(two & 0xff) | e4m3_to_f16(two >> 8 & 0xff) << 16;
  };
  return make_uint2(pair(codes), pair(codes >> 16));
}

// ---- Arithmetic

inline float ramp(float value, float slope, float start) {
  const float sum = fmaf(value, slope, start);
  return sum > 1 ? 1 : sum > 0 ? sum : 0;
}

// Magnitudes compare as integers, and a NaN's is the largest.
inline u32 larger_under(u32 mask, u32 a, u32 b) { return max(a & mask, b & mask); }

inline u32 larger_f32(u32 a, u32 b) { return larger_under(0x7fffffff, a, b) | (a ^ b) >> 31 << 31; }

inline u32 larger_f16(u32 a, u32 b) {
  return larger_under(0x7fff, a, b) | larger_under(0x7fff0000, a, b) | ((a ^ b) & 0x80008000);
}

inline u32 larger_bf16(u32 a, u32 b) { return larger_f16(a, b); }

}  // namespace hep::ptx
