// Lists the operands of a batch of combine's sums.
#pragma once

#include "common/reduce.cuh"
#include "normal/entries.cuh"

namespace hep {

// A row of the experts' output, with the call's weight for it.
__device__ __forceinline__ Operand expert_row(const KernelArgs& args, int row,
                                              bool weighted = true) {
  const u32 weight = weighted && args.weights ? __float_as_uint(args.weights[row]) : kUnitWeight;
  return {args.x + row * args.x_stride, weight, 0, 1};
}

// What a job's lane learns of its entry.
struct ExpertRows {
  int count = 0;
  int first_slot = -1;  // That chose this rank.
};

// Lists the rows of `count` entries in slot order. If the weights come `by_slot`, each row has its
// slot in place of one.
__device__ __forceinline__ ExpertRows list_expert_rows(const Block& block, const Worker& worker,
                                                       int first_entry, int count,
                                                       bool by_slot = false) {
  const SlotLanes lanes(block.comm);
  const u32 own_lanes = lanes.of(own_job(count));
  ExpertRows found;
  int earlier = 0, first_lane = 0;  // Of the round before, which only a batch of one can have.
  __syncwarp();
  lanes.for_each(count, [&](JobSlot own) {
    const Target target(block, first_entry, own);
    const u32 rows = __ballot_sync(kAllLanes, target.row >= 0);
    const u32 chosen = __ballot_sync(kAllLanes, target.number != kElsewhere) & own_lanes;
    if (target.row >= 0) {
      Operand operand = expert_row(block.args, target.row, !by_slot);
      if (by_slot) operand.weight = own.slot;
      operands_of(block, worker,
                  own.job)[earlier + __popc(rows & lanes.of(own.job) & lanes_below())] = operand;
    }
    if (found.first_slot < 0 && chosen)
      found.first_slot = first_lane + __ffs(chosen) - __ffs(own_lanes);
    earlier = found.count += __popc(rows & own_lanes);
    first_lane += kWarpSize;
  });
  __syncwarp();
  return found;
}

// Where a `Partial` is. Its offset counts from the start of the ring's region if it is summed, and
// from the start of the experts' output if it is in place. If the reader, on the same rank, is to
// sum an entry's rows itself, the offset is that entry's number.
enum Place : u32 { kNowhere, kSummed, kInPlace, kEntry };

// The descriptor for `count` listed rows, whose sum would go to `offset`. A single row stays where
// it is if its reader can reach it: on this rank, or in a zero-copy buffer.
__device__ __forceinline__ Partial partial_for(const Block& block, const Operand* rows, int count,
                                               bool read_here, i64 offset) {
  const KernelArgs& args = block.args;
  if (!args.pitch || count == 0) return {kNowhere, 0, 0};
  if (count == 1 && (read_here || args.zero_copy))
    return {kInPlace, rows->weight, rows->row - args.x};
  return {kSummed, kUnitWeight, offset};
}

// What the offset of a row in place counts from, for rank `local` of the node.
__device__ __forceinline__ const char* expert_rows_of(const Block& block, int local) {
  return local == block.local() ? block.args.x : block.shared.zero_copy_buffers[local];
}

// Writes the value of each slot that chose this rank, or with kSumSlots of every slot, to that slot
// of its job's `values`.
__device__ __forceinline__ void return_values(const Block& block, int first_entry, int count,
                                              float* values) {
  SlotLanes(block.comm).for_each(count, [&](JobSlot own) {
    const Target target(block, first_entry, own);
    float* to = from_lane(values, own.job) + own.slot;
    if (block.args.phases & kSumSlots ? own.real : target.number != kElsewhere)
      *link::write(to) = target.weight < 0 ? 0.0f : block.args.values[target.weight];
  });
}

// What a job's lane learns of its token's partial sums.
struct PartialSums {
  int ready = 0;  // The same on all lanes: how many jobs are listed. None if a wait failed.
  int count = 0;
  bool has_contributors = false;
};

// Lists the partial sums of as many of `count` tokens as are ready, each token's by ascending
// contributor: the rank or node that holds one. All lanes call each of these together:
//
// - `contributor_of(slot)`, for a real one, or kNobody.
// - `await(slot, contributor)`, which gives the lanes that are ready, as `await_some` does.
// - `locate(slot, contributor, first_slot)`, with the first slot that chose that contributor. It
//   gives the slot's row if it brings one, and else a null row.
template <class ContributorOf, class Await, class Locate>
__device__ __forceinline__ PartialSums list_partial_sums(const Block& block, const Worker& worker,
                                                         int count, ContributorOf contributor_of,
                                                         Await await, Locate locate) {
  const SlotLanes lanes(block.comm);
  // The worker's share is idle, so it holds the rows by slot until those are sorted.
  const auto by_slot = [&](int job) { return at<Operand>(worker.at(0), 0) + (job << lanes.shift); };
  __syncwarp();
  lanes.for_each(count, [&](JobSlot own) {
    if (own.real) by_slot(own.job)[own.slot].contributor = contributor_of(own);
  });
  __syncwarp();

  lanes.for_each(count, [&](JobSlot own) {
    Operand* slots = by_slot(own.job);
    u32 contributor = own.real ? slots[own.slot].contributor : kNobody;
    int first_slot = 0;
    ROLLED for (int slot = lanes.top_k - 1; slot >= 0; --slot) {
      if (slots[slot].contributor == contributor) first_slot = slot;
    }
    count = lanes.leading(await(own, contributor), count);
    if (own.job >= count) contributor = kNobody;
    const Operand operand = locate(own, contributor, first_slot);
    if (!own.real) return;
    slots[own.slot].row = operand.row;
    slots[own.slot].weight = operand.weight;
  });
  __syncwarp();

  PartialSums found{count};
  lanes.for_each(count, [&](JobSlot own) {
    const Operand* slots = by_slot(own.job);
    Operand operand = slots[own.real ? own.slot : 0];
    int place = 0;
    bool leads = true;
    operand.rows = 0;
    ROLLED for (int slot = 0; slot < lanes.top_k; ++slot) {
      const Operand other = slots[slot];
      const bool same = other.row && other.contributor == operand.contributor;
      place += (other.row && other.contributor < operand.contributor) || (same && slot < own.slot);
      operand.rows += same;
      leads &= !same || slot >= own.slot;
    }
    if (!leads) operand.rows = 0;
    if (own.real && operand.row) operands_of(block, worker, own.job)[place] = operand;
    const u32 own_lanes = lanes.of(own_job(count));
    found.count += __popc(__ballot_sync(kAllLanes, own.real && operand.row) & own_lanes);
    found.has_contributors |=
        (__ballot_sync(kAllLanes, own.real && operand.contributor != kNobody) & own_lanes) != 0;
  });
  __syncwarp();
  return found;
}

// Sets each slot of each job's `to` from `values_of(job, contributor)`, or to zero if it has no
// contributor. With kSumSlots it adds up those of all the job's contributors, ascending. A job may
// have no `to`.
template <class ContributorOf, class ValuesOf>
__device__ __forceinline__ void collect_values(const Block& block, int count, float* to,
                                               ContributorOf contributor_of, ValuesOf values_of) {
  SlotLanes(block.comm).for_each(count, [&](JobSlot own) {
    float* values = from_lane(to, own.job);
    if (!own.real || !values) return;
    if (!(block.args.phases & kSumSlots)) {
      const u32 contributor = contributor_of(own);
      values[own.slot] = contributor == kNobody ? 0.0f : values_of(own.job, contributor)[own.slot];
      return;
    }
    float sum = 0.0f;
    ROLLED for (u32 least = 0;;) {
      u32 next = kNobody;
      ROLLED for (JobSlot other = {own.job, 0, true}; other.slot < block.comm.top_k; ++other.slot) {
        if (const u32 contributor = contributor_of(other); contributor >= least)
          next = min(next, contributor);
      }
      if (next == kNobody) break;
      sum += values_of(own.job, next)[own.slot];
      least = next + 1;
    }
    values[own.slot] = sum;
  });
}

// The last sums of `found.ready` tokens from `first_token` on, to which this adds the bias. Their
// values go to `values`.
__device__ __forceinline__ Sum last_sum(const Block& block, const Worker& worker, i64 first_token,
                                        PartialSums found, float*& values) {
  const KernelArgs& args = block.args;
  const i64 token = first_token + lane_id(), offset = token * block.comm.hidden * kItemBytes;
  values = args.weights_out + token * block.comm.top_k;
  if (!args.bias) return {args.out + offset, found.count};
  if (lane_id() < found.ready)
    operands_of(block, worker, lane_id())[found.count] = {args.bias + offset, kUnitWeight, 0, 1};
  return {args.out + offset, found.count + 1};
}

}  // namespace hep
