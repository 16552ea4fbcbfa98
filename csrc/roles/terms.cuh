// Finds the terms of combine's sums.
#pragma once

#include "core/sum.cuh"
#include "route/route.cuh"

namespace hep {

// Lists an entry's rows of the experts' output, in slot order, each tagged with the call's weight
// for that row, or with its slot if the weights come `by_slot`.
__device__ __forceinline__ void list_expert_rows(const Block& block, Worker& worker,
                                                 const HeldEntry& entry, bool by_slot = false) {
  const Call& call = block.call;
  worker.clear();
  entry.for_each_row(block, [&](bool has, int row, int slot) {
    u32 tag = by_slot ? slot : kUnitWeight;
    if (has && !by_slot && call.weights) tag = __float_as_uint(call.weights[row]);
    worker.append(has, call.x + row * call.x_stride, tag);
  });
}

// What a rank tells the reader of its partial sum for a token: where to find it.
struct alignas(16) Tip {
  enum Place : u32 { kNone, kSummed, kInPlace, kEntry } place;
  u32 weight;  // Or its slot, if the reader has the weights.
  // In a region if summed. In place, from the start of the experts' output. An entry's number if
  // the reader, on the same rank, is to sum its rows.
  i64 offset;
};

// The tip for the rows that `list_expert_rows` found, whose sum would go to `offset`. A lone row
// stays where it is if its reader can reach it: on this rank, or in a buffer that this rank lends.
__device__ __forceinline__ Tip tip_for(const Block& block, const Worker& worker, bool read_here,
                                       i64 offset) {
  const Call& call = block.call;
  if (!call.pitch || worker.count == 0) return {Tip::kNone, 0, 0};
  if (worker.count == 1 && (read_here || call.lends))
    return {Tip::kInPlace, worker.tag(0), worker.row(0) - call.x};
  return {Tip::kSummed, kUnitWeight, offset};
}

// What the offset of a row in place counts from, for rank `local` of the node.
__device__ __forceinline__ const char* expert_rows_of(const Block& block, int local) {
  return local == block.local() ? block.call.x : block.shared.lent[local];
}

// Writes the value of each slot that chose this rank to that slot of `values`.
__device__ __forceinline__ void return_values(const Block& block, const HeldEntry& entry,
                                              float* values) {
  entry.for_each_slot(block.world, [&](int slot, int target) {
    if (target == kElsewhere) return;
    values[slot] =
        target == kDropped ? 0.0f : block.call.values[entry.weight_index(block, slot, target)];
  });
}

// The holders of a token's partial sums, ranks or nodes, as a warp has them.
struct Holders {
  u32 low, high;  // Of slots `lane` and `lane + 32`, or kNobody.

  // `holder_of(rank)` gives the holder of a slot that chose that rank.
  template <class HolderOf>
  __device__ Holders(const World& world, const u16* owners, HolderOf holder_of) {
    const auto holder = [&](int slot) -> u32 {
      const u32 owner = slot < world.top_k ? owners[slot] : kNobody;
      return owner == kNobody ? kNobody : holder_of(owner);
    };
    low = holder(lane_id());
    high = holder(lane_id() + kWarpSize);
  }

  __device__ bool none() const { return __all_sync(kAllLanes, low == kNobody && high == kNobody); }

  // Calls `visit(has, holder, slot)` on every lane, up to twice, so that each holder comes once,
  // ascending by lane, with the first slot that chose it.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    u32 keys[2] = {low << 8 | lane_id(), high << 8 | (lane_id() + kWarpSize)};
    ROLLED for (int found = kWarpSize; found == kWarpSize;) {
      u32 own = kNobody << 8;
      ROLLED for (found = 0; found < kWarpSize; ++found) {
        const u32 least = __reduce_min_sync(kAllLanes, min(keys[0], keys[1]));
        if (least >> 8 >= kNobody) break;
        if (lane_id() == found) own = least;
        if (keys[0] >> 8 == least >> 8) keys[0] = ~0u;
        if (keys[1] >> 8 == least >> 8) keys[1] = ~0u;
      }
      if (found) visit(lane_id() < found, own >> 8, own & 0xff);
    }
  }

  // Sets each slot of `to` from the values that its holder sent, or to zero.
  template <class ValuesOf>
  __device__ __forceinline__ void collect(const World& world, float* to, ValuesOf values_of) const {
    const auto set = [&](int slot, u32 holder) {
      if (slot < world.top_k) to[slot] = holder == kNobody ? 0.0f : values_of(holder)[slot];
    };
    set(lane_id(), low);
    set(lane_id() + kWarpSize, high);
    __syncwarp();
  }
};

// Where a token's last sum goes, and its values. The bias joins the worker's list.
struct Result {
  char* row;
  float* values;
};

__device__ __forceinline__ Result result_of(const Block& block, Worker& worker, i64 token) {
  const Call& call = block.call;
  const i64 offset = token * block.world.hidden * kItemBytes;
  if (call.bias) worker.append(lane_id() == 0, call.bias + offset, kUnitWeight);
  return {call.out + offset, call.weights_out + token * block.world.top_k};
}

}  // namespace hep
