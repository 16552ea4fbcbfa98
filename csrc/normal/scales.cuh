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

// The first word of a row's swizzled scales. Each word has a tile of its own for 128 rows.
__device__ __forceinline__ u32* swizzled_row(const KernelArgs& args, u32 slab, u32 row) {
  const i64 tiles =
      static_cast<i64>(slab) * ceil_div(args.slab_rows, kSwizzleRows) + row / kSwizzleRows;
  return args.scales_out + tiles * args.scale_words * kSwizzleRows + row % 32 * 4 +
         row % kSwizzleRows / 32;
}

// Where the scales of a row of the output lie: in words that are `stride` apart.
struct OutputScales {
  u32* first;
  i64 stride;

  __device__ OutputScales(const KernelArgs& args, u32 row) {
    if (kBlockScaled && !(args.fp8 & kSwizzle)) {
      first = args.scales_out + static_cast<i64>(row) * args.scale_words;
      stride = 1;
      return;
    }
    const u32 slab = row / args.slab_rows, within = row - slab * args.slab_rows;
    first = kBlockScaled
                ? swizzled_row(args, slab, within)
                : args.scales_out + slab * args.out_slab_stride + within * args.out_row_stride;
    stride = kBlockScaled ? kSwizzleRows : args.out_column_stride;
  }

  __device__ u32& operator[](int word) const { return first[word * stride]; }
};

// The bytes of a row's row-major block scales, if those are no whole words. Else 0.
__device__ __forceinline__ int ragged_scale_bytes(const Block& block) {
  if (!kBlockScaled || block.args.fp8 & kSwizzle) return 0;
  const u32 hidden = block.comm.hidden;
  const int bytes = is_nvfp4(block.args) ? ceil_div<u32>(hidden, kNvfp4Block)
                                         : ceil_div<u32>(hidden, kMxfp8Block);
  return bytes % 4 ? bytes : 0;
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
  if (const int bytes = ragged_scale_bytes(block); rarely(bytes)) {
    u8* to = reinterpret_cast<u8*>(args.scales_out) + static_cast<i64>(row) * bytes;
    ROLLED for (int byte = lane_id(); byte < bytes; byte += kWarpSize) {
      to[byte] = reinterpret_cast<const u8*>(scales)[byte];
    }
    return;
  }
  const OutputScales to(args, row);
  const bool packs = !kBlockScaled && args.fp8 & kPackScales;
  ROLLED for (int word = lane_id(); word < output_scale_words(args); word += kWarpSize) {
    to[word] =
        packs ? pack_exponents(scales + 4 * word, args.scale_words - 4 * word) : scales[word];
  }
}

// The grid calls `visit(row, column)` for each cell of a table.
template <class Visit>
__device__ __forceinline__ void for_each_cell(i64 rows, u32 columns, Visit visit) {
  ROLLED for (u32 cell = blockIdx.x * kThreads + threadIdx.x; cell < rows * columns;
              cell += gridDim.x * kThreads) {
    visit(cell / columns, cell % columns);
  }
}

// The whole grid calls it.
__device__ __forceinline__ void zero_scales(const Block& block, Gap gap) {
  const KernelArgs& args = block.args;
  if (const i64 bytes = ragged_scale_bytes(block))
    return for_each_cell(gap.end - gap.begin, bytes, [&](u32 row, u32 byte) {
      reinterpret_cast<u8*>(args.scales_out)[(gap.begin + row) * bytes + byte] = 0;
    });
  for_each_cell(gap.end - gap.begin, output_scale_words(args),
                [&](u32 row, u32 word) { OutputScales(args, gap.begin + row)[word] = 0; });
}

// Zeroes the rows that fill up each slab's last swizzled tiles. The whole grid calls it.
__device__ __forceinline__ void pad_swizzled_scales(const KernelArgs& args) {
  if (!kBlockScaled || !(args.fp8 & kSwizzle) || args.rows == 0) return;
  const u32 padding = -args.slab_rows & (kSwizzleRows - 1);
  for_each_cell(args.rows / args.slab_rows * padding, args.scale_words, [&](u32 row, u32 word) {
    swizzled_row(args, row / padding, args.slab_rows + row % padding)[word * kSwizzleRows] = 0;
  });
}

}  // namespace hep
