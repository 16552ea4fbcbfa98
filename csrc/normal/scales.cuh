// A row's scales: where they lie in its metadata, and in a dispatch's output.
#pragma once

#include "common/block.cuh"

namespace hep {

// Where the scales begin in a row's metadata, in words. They end with it.
__device__ __forceinline__ int scales_in_metadata(const Block& block) {
  return block.args.metadata_pitch / 4 - block.args.scale_words;
}

__device__ __forceinline__ int output_scale_words(const KernelArgs& args) {
  return args.fp8 & kPackScales ? ceil_div(args.scale_words, 4) : args.scale_words;
}

__device__ __forceinline__ u32& output_scale(const KernelArgs& args, u32 row, int word) {
  const u32 slab = row / args.slab_rows;
  return args.scales_out[slab * args.out_slab_stride +
                         (row - slab * args.slab_rows) * args.out_row_stride +
                         word * args.out_column_stride];
}

// Four float32 scales as their exponent bytes.
__device__ __forceinline__ u32 pack_exponents(const u32* scales, int count) {
  u32 packed = 0;
#pragma unroll
  for (int scale = 0; scale < 4; ++scale)
    if (scale < count) packed |= (scales[scale] >> 23 & 0xff) << 8 * scale;
  return packed;
}

// The warp writes the scales of a row of the output.
__device__ __forceinline__ void receive_scales(const Block& block, int row, const u32* metadata) {
  const KernelArgs& args = block.args;
  const u32* scales = metadata + scales_in_metadata(block);
  u32* first = &output_scale(args, row, 0);
  ROLLED for (int word = lane_id(); word < output_scale_words(args); word += kWarpSize) {
    first[word * args.out_column_stride] =
        args.fp8 & kPackScales ? pack_exponents(scales + 4 * word, args.scale_words - 4 * word)
                               : scales[word];
  }
}

// The whole grid calls it.
__device__ __forceinline__ void zero_scales(const KernelArgs& args, Gap gap) {
  const i64 rows = gap.end - gap.begin;
  const u32 words = output_scale_words(args);
  ROLLED for (u32 cell = blockIdx.x * kThreads + threadIdx.x; cell < rows * words;
              cell += gridDim.x * kThreads) {
    output_scale(args, gap.begin + cell / words, cell % words) = 0;
  }
}

}  // namespace hep
