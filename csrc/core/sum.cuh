// Sums a worker's list of rows in float32, a tile at a time, with the next tiles already loading.
#pragma once

#include "core/items.cuh"
#include "core/worker.cuh"

namespace hep {

constexpr int kTileVectors = kTileBytes / (16 * kWarpSize);
constexpr u32 kUnitWeight = 0x3f800000u;

// Whether a weighted row is a rank's whole partial sum, read in place. It is then rounded as that
// rank would have rounded it, so that zero-copy changes no bit.
enum class Terms { rows, partial_sums };

struct TileSum {
  float values[kTileVectors][kVectorItems] = {};

  template <class Prepare>
  __device__ __forceinline__ void add(const char* tile, Prepare prepare) {
#pragma unroll
    for (int vector = 0; vector < kTileVectors; ++vector) {
      float term[kVectorItems];
      unpack_vector(reinterpret_cast<const uint4*>(tile)[vector * kWarpSize + lane_id()], term);
      prepare(term);
#pragma unroll
      for (int item = 0; item < kVectorItems; ++item)
        values[vector][item] = __fadd_rn(values[vector][item], term[item]);
    }
  }

  template <Terms terms>
  __device__ __forceinline__ void add_weighted(const char* tile, u32 weight) {
    if (weight == kUnitWeight) return add(tile, [](float*) {});
    add(tile, [&](float* term) {
#pragma unroll
      for (int item = 0; item < kVectorItems; ++item)
        term[item] = __fmul_rn(term[item], __uint_as_float(weight));
      if constexpr (terms == Terms::partial_sums) unpack_vector(pack_vector(term), term);
    });
  }

  __device__ __forceinline__ void store(char* out, int bytes, Use use) const {
    const int whole = bulk_bytes(out, bytes);
#pragma unroll
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const int offset = (vector * kWarpSize + lane_id()) * 16;
      const uint4 packed = pack_vector(values[vector]);
      if (offset >= whole) {
        if (offset < bytes) store_ragged(out + offset, packed, bytes - offset);
      } else if (use == kOnce) {
        __stcs(reinterpret_cast<uint4*>(out + offset), packed);
      } else {
        *reinterpret_cast<uint4*>(out + offset) = packed;
      }
    }
  }

 private:
  static __device__ __forceinline__ void store_ragged(char* out, uint4 packed, int bytes) {
    const u32 words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int half = 0; half < 8; ++half)
      if (2 * half < bytes) reinterpret_cast<u16*>(out)[half] = words[half / 2] >> 16 * (half % 2);
  }
};

// Writes the sum of the list to `out`, or zeros if it is empty. Each tag is its row's weight.
// The rows are free on return.
template <Terms terms>
__device__ __forceinline__ void sum_rows(Worker& worker, char* out, Span span, Use sources,
                                         Use target) {
  const int end = span.end * kItemBytes;
  int fetch_offset = span.begin * kItemBytes, fetch_term = 0;
  const auto fetch_next = [&](int tile) {
    if (worker.count == 0 || fetch_offset >= end) return;
    worker.fetch(tile, worker.rows[fetch_term] + fetch_offset, min(kTileBytes, end - fetch_offset),
                 sources);
    if (++fetch_term < worker.count) return;
    fetch_term = 0;
    fetch_offset += kTileBytes;
  };

  worker.reclaim();
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) fetch_next(tile);

  int tile = 0;
  for (int offset = span.begin * kItemBytes; offset < end; offset += kTileBytes) {
    TileSum sum;
#pragma unroll 1
    for (int term = 0; term < worker.count; ++term) {
      worker.await(tile);
      sum.add_weighted<terms>(worker.slot + tile * kTileBytes, worker.tags[term]);
      // Without this fence the next load could overtake the lanes' reads of the tile.
      ptx::fence_async_shared();
      __syncwarp();
      fetch_next(tile);
      tile = (tile + 1) % kTiles;
    }
    sum.store(out + offset, min(kTileBytes, end - offset), target);
  }
}

}  // namespace hep
