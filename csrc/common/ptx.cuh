// Every line of PTX in the library, one instruction to a wrapper.
#pragma once

#include "common/types.cuh"

namespace hep::ptx {

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

__device__ __forceinline__ u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// True on one lane of a whole warp. The compiler issues a bulk copy under it with no loop over
// lanes.
__device__ __forceinline__ bool elect() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Shows the compiler that a whole warp has the same value. As long as it can prove that a warp
// stays together, it keeps what the lanes share in uniform registers, and the hot loops are far
// shorter. A call, or a release by some lanes only, ends that proof for all code that can follow
// it.
__device__ __forceinline__ u32 uniform(u32 value) { return __shfl_sync(kAllLanes, value, 0); }

// ---- Time

__device__ __forceinline__ u64 now_ns() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// Every polling loop pauses, which leaves the issue slots to the warps that have work.
__device__ __forceinline__ void pause() { asm volatile("nanosleep.u32 40;"); }

// ---- Hints

// Asks for a line of memory that this block will soon read.
__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// ---- Words in global memory that others poll

template <Scope scope>
__device__ __forceinline__ u64 load_acquire(const u64* word) {
  u64 value;
  if constexpr (scope == Scope::gpu)
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  else
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

template <Scope scope>
__device__ __forceinline__ void store_release(u64* word, u64 value) {
  if constexpr (scope == Scope::gpu)
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
  else
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ __forceinline__ u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ void store_relaxed(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

template <Scope scope>
__device__ __forceinline__ void fence() {
  if constexpr (scope == Scope::gpu)
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
  else
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

// ---- Words in shared memory that other warps of the block poll

__device__ __forceinline__ u32 load_acquire_block(const u32* word) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(value)
               : "r"(shared_address(word))
               : "memory");
  return value;
}

__device__ __forceinline__ void store_release_block(u32* word, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(word)), "r"(value)
               : "memory");
}

// ---- Bulk copies (TMA). Addresses and sizes are multiples of 16.

// A barrier that one arrival completes.
__device__ __forceinline__ void barrier_init(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(barrier)) : "memory");
}

// Arrives, and holds the phase open until `bytes` have landed.
__device__ __forceinline__ void barrier_expect(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

// Whether the phase with this parity is complete. May sleep for a short while first.
__device__ __forceinline__ bool barrier_test(u64* barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
      "}"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}

// The L2 policy for bytes that this call touches once, or for bytes that it will read again.
__device__ __forceinline__ u64 cache_policy(bool once) {
  u64 policy;
  if (once)
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void bulk_load(void* shared, const void* global, u32 bytes, u64* barrier,
                                          u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void bulk_store(void* global, const void* shared, u32 bytes,
                                           u64 policy) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
          global),
      "r"(shared_address(shared)), "r"(bytes), "l"(policy)
      : "memory");
}

// Asks for bytes to be brought into L2.
__device__ __forceinline__ void bulk_prefetch(const void* global, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// Closes a group of this thread's bulk stores.
__device__ __forceinline__ void bulk_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's groups have read their shared memory. They may not have landed.
__device__ __forceinline__ void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Waits until this thread's groups have landed.
__device__ __forceinline__ void bulk_wait_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// Orders ordinary accesses and bulk copies of the same shared memory.
__device__ __forceinline__ void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders ordinary accesses and bulk copies of the same global memory.
__device__ __forceinline__ void fence_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// ---- A thread's own vectors of 16 bytes

// These take their condition along, or the compiler would work out each address anew under it.

// Starts to load one into shared memory, past L1. Only this thread may wait for it. It takes no
// cache policy, of which ptxas 13.0 can make an illegal instruction.
__device__ __forceinline__ void async_load_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(u32{wanted})
      : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, void* global, uint4 vector) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          global),
      "r"(vector.x), "r"(vector.y), "r"(vector.z), "r"(vector.w), "r"(u32{wanted})
      : "memory");
}

// The same for the first 1, 4 or 8 `bytes` of two words.
template <int bytes>
__device__ __forceinline__ void store_part_if(bool wanted, void* global, uint2 words) {
#define HEP_STORE_IF(store)                                                           \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p " store "; }" ::"l"(global), \
               "r"(words.x), "r"(words.y), "r"(u32{wanted})                           \
               : "memory")
  if constexpr (bytes == 1) HEP_STORE_IF("st.global.u8 [%0], %1");
  if constexpr (bytes == 4) HEP_STORE_IF("st.global.u32 [%0], %1");
  if constexpr (bytes == 8) HEP_STORE_IF("st.global.v2.u32 [%0], {%1, %2}");
#undef HEP_STORE_IF
}

// Closes a group of this thread's loads.
__device__ __forceinline__ void async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until all groups but the newest `pending` have landed.
template <int pending>
__device__ __forceinline__ void async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// ---- Conversions, to nearest even. `low` takes the low bits.

__device__ __forceinline__ u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float unpack_f16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Saturates at 448, and keeps NaN.
__device__ __forceinline__ u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Four E4M3 values as float16, which is exact.
__device__ __forceinline__ uint2 widen_e4m3(u32 codes) {
  uint2 halves;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low;"
      " cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y)
      : "r"(codes));
  return halves;
}

// ---- Arithmetic

// `value * slope + start`, held between 0 and 1. A NaN gives 0.
__device__ __forceinline__ float ramp(float value, float slope, float start) {
  float held;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(held) : "f"(value), "f"(slope), "f"(start));
  return held;
}

// For each item of two words, the larger magnitude or a NaN, with any sign.
__device__ __forceinline__ u32 larger_bf16(u32 a, u32 b) {
  u32 word;
  asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

__device__ __forceinline__ u32 larger_f16(u32 a, u32 b) {
  u32 word;
  asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

__device__ __forceinline__ u32 larger_f32(u32 a, u32 b) {
  u32 word;
  asm("max.NaN.xorsign.abs.f32 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

}  // namespace hep::ptx
