// MXFP8 and NVFP4, whose scales are a byte for each short block. They have a build of their own,
// in which dispatch carries them and combine sends FP8 sums. In any other all of this is constant.
#pragma once

#include "common/abi.cuh"

namespace hep {

constexpr bool kBlockScaled = HEP_BLOCK_SCALED;

__device__ __forceinline__ bool is_nvfp4(const KernelArgs& args) {
  return kBlockScaled && args.fp8 & kNvfp4;
}

// Of a dispatched row's first `items`. NVFP4 has two in a byte.
__device__ __forceinline__ int wire_bytes(const KernelArgs& args, int items) {
  return is_nvfp4(args) ? (items + 1) >> 1 : items * args.item_bytes;
}

// The bits of NVFP4's global scale, or 0 in a call that has none.
__device__ __forceinline__ u32 global_scale_bits(const KernelArgs& args) {
  return kBlockScaled && args.global_scale ? __float_as_uint(*args.global_scale) : 0;
}

// Whether it is anything but positive, normal and finite.
__device__ __forceinline__ bool has_bad_global_scale(const KernelArgs& args) {
  return kBlockScaled && args.global_scale && global_scale_bits(args) - 0x00800000u >= 0x7f000000u;
}

}  // namespace hep
