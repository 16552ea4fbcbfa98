// Copies each token, read once, to all of its rows. It moves bytes, so it serves every dtype.
#include "extension/grid.cuh"

namespace hep {

struct Spread {
  const char* x;
  i64 x_stride;  // In bytes.
  char* out;
  i64 row_bytes, tokens, top_k;
  const int* row_of;
  const i64* entry_of;
  const int* end;  // The rows in use, padding included.
};

template <class Unit>
__device__ void copy_tokens(const Spread& call) {
  const int units = call.row_bytes / sizeof(Unit), pieces = ceil_div(units, kPieceUnits);
  for (i64 task = first_task(); task < call.tokens * pieces; task += task_step()) {
    const i64 token = task / pieces;
    const int first = (task - token * pieces) * kPieceUnits + lane_id();
    const Unit* from = reinterpret_cast<const Unit*>(call.x + token * call.x_stride);
    Unit held[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      if (first + i * kWarpSize < units) held[i] = from[first + i * kWarpSize];
    for (int slot = 0; slot < call.top_k; ++slot) {
      const int row = __ldg(call.row_of + token * call.top_k + slot);
      if (row < 0) continue;
      Unit* to = reinterpret_cast<Unit*>(call.out + row * call.row_bytes);
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        if (first + i * kWarpSize < units) to[first + i * kWarpSize] = held[i];
    }
  }
}

template <class Unit>
__device__ void zero_padding(const Spread& call) {
  const int units = call.row_bytes / sizeof(Unit), end = *call.end;
  for (i64 row = first_task(); row < end; row += task_step()) {
    if (call.entry_of[row] < call.tokens * call.top_k) continue;
    Unit* to = reinterpret_cast<Unit*>(call.out + row * call.row_bytes);
    for (int unit = lane_id(); unit < units; unit += kWarpSize) to[unit] = Unit{};
  }
}

template <class Unit>
__device__ void spread_as(const Spread& call) {
  copy_tokens<Unit>(call);
  zero_padding<Unit>(call);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    spread_rows(const __grid_constant__ World world, const __grid_constant__ Spread call) {
  const u64 bits = bits_of(call.x) | bits_of(call.out) | call.x_stride | call.row_bytes;
  if (bits % 16 == 0)
    spread_as<uint4>(call);
  else if (bits % 4 == 0)
    spread_as<u32>(call);
  else
    spread_as<u8>(call);
}

}  // namespace hep
