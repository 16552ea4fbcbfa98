// A dispatch's output: the parts that no token writes.
#pragma once

#include "normal/scales.cuh"
#include "notify/route.cuh"

namespace hep {

template <class Unit>
__device__ __forceinline__ void fill_across_grid(Unit* units, i64 count, Unit value) {
  ROLLED for (i64 unit = blockIdx.x * kThreads + threadIdx.x; unit < count;
              unit += gridDim.x * kThreads) {
    units[unit] = value;
  }
}

// Zeroes the rows and scales of a gap. The blocks share each gap.
__device__ __forceinline__ void zero_padding(const Block& block, Gap gap) {
  const KernelArgs& args = block.args;
  const i64 row_bytes = wire_bytes(args, block.comm.hidden), rows = gap.end - gap.begin;
  char* first = args.out + gap.begin * row_bytes;
  if (row_bytes % 16 == 0)
    fill_across_grid(reinterpret_cast<uint4*>(first), rows * row_bytes / 16,
                     make_uint4(0, 0, 0, 0));
  else
    fill_across_grid<char>(first, rows * row_bytes, 0);
  zero_scales(block, gap);
}

// The route keeps its summary, and the caller gets a copy. The last block is the one that wrote it.
__device__ __forceinline__ void copy_summary(const KernelArgs& args) {
  if (!args.summary_out || blockIdx.x != gridDim.x - 1) return;
  ROLLED for (int word = kThreads - 1 - threadIdx.x; word < 2 * args.local_experts + 2;
              word += kThreads) {
    args.summary_out[word] = args.summary[word];
  }
}

// Fills in what no token writes. The whole grid calls it.
__device__ __forceinline__ void fill_gaps(const Block& block) {
  const KernelArgs& args = block.args;
  copy_summary(args);
  pad_swizzled_scales(args);
  const Gap* gaps = Route(block).gaps();
  const i64 width = args.layout == kPlain ? block.comm.top_k : 1;
  ROLLED for (int base = 0; base <= args.local_experts; base += kWarpSize) {
    Gap held = base + lane_id() <= args.local_experts ? gaps[base + lane_id()] : Gap{0, 0};
    held.end = min(held.end, args.rows);  // The route may be older than the output.
    ROLLED for (u32 open = __ballot_sync(kAllLanes, held.begin < held.end); open;
                open &= open - 1) {
      const int lane = __ffs(open) - 1;
      const Gap gap{__shfl_sync(kAllLanes, held.begin, lane),
                    __shfl_sync(kAllLanes, held.end, lane)};
      const i64 first = gap.begin * width, count = (gap.end - gap.begin) * width;
      if (args.weights_out) fill_across_grid(args.weights_out + first, count, 0.0f);
      if (args.topk_ids) fill_across_grid<i64>(args.topk_ids + first, count, -1);
      const bool is_padding = args.layout == kGrouped && base + lane < args.local_experts;
      if (args.out && (is_padding || args.zero_unused)) zero_padding(block, gap);
    }
  }
}

// After a failure, a warp leaves no id unwritten, since the caller's queued kernels index by them.
__device__ __forceinline__ void void_ids(const Block& block) {
  const i64 ids = block.args.topk_ids ? static_cast<i64>(block.args.rows) * block.comm.top_k : 0;
  ROLLED for (i64 id = lane_id(); id < ids; id += kWarpSize) { block.args.topk_ids[id] = -1; }
}

}  // namespace hep
