// The source's half of routing: turns its channel's ids into bins, ordinals and counts.
#pragma once

#include "notify/exchange.cuh"

namespace hep {

// One warp's running counts by bin, and the last token that it saw go to each rank.
struct Histogram {
  u32 *counts, *last_token;

  // Gives the lanes that name a bin consecutive ordinals in it, in lane order.
  __device__ u32 take(u32 bin) const {
    const u32 alike = __match_any_sync(kAllLanes, bin);
    const u32 ordinal = bin == kNobody ? 0 : counts[bin] + __popc(alike & lanes_below());
    __syncwarp();
    if (bin != kNobody && alike >> lane_id() == 1) counts[bin] = ordinal + 1;
    __syncwarp();
    return ordinal;
  }

  // Whether this lane's slot is the first of its token to choose `owner`.
  __device__ bool first_choice(u32 token, u32 owner) const {
    const u32 twins = __match_any_sync(kAllLanes, token << 16 | owner);
    const bool first =
        owner != kNobody && !(twins & lanes_below()) && last_token[owner] != token + 1;
    __syncwarp();
    if (first) atomicMax(last_token + owner, token + 1);
    return first;
  }
};

// Numbers the slots of tokens [begin, end) of the channel, as if no token came before them.
__device__ __forceinline__ void number_slots(const Block& block, Histogram histogram, int begin,
                                             int end, u16* owners) {
  const DevComm& comm = block.comm;
  const Placement placement(block);
  const Choices choices = own_choices(block);
  const int stride = slot_stride(comm);
  ROLLED for (int base = begin * stride; base < end * stride; base += kWarpSize) {
    const u32 place = base + lane_id();
    const int index = place / stride, slot = place % stride;
    const bool real = index < end && slot < comm.top_k;
    const u32 pair = (block.first_token(blockIdx.x) + index) * comm.top_k + slot;
    const i64 id = real ? load_id(block.args, pair) : -1;
    const bool chosen = id >= 0 && id < block.args.experts;
    if (!chosen && id != -1) atomicMin(&block.shared.first_bad_pair, pair);

    const u32 placed = chosen ? placement.by_expert[id] : ~0u;
    const u32 owner = placed >> 16, bin = placed & 0xffff;
    const u32 in_expert = histogram.take(bin);
    const bool first = histogram.first_choice(index, owner);
    const u32 in_rank = histogram.take(first ? placement.first_bin[owner + 1] - 1 : kNobody);

    if (index >= end) continue;
    const Record record = choices.record(index);
    record.bins()[slot] = bin;
    if (owners) owners[place] = owner;
    if (real) record.ordinals(comm)[slot] = block.args.layout == kPlain ? in_rank : in_expert;
  }
}

// Adds what the warps before this one counted.
__device__ __forceinline__ void shift_ordinals(const Block& block, const u32* earlier, int begin,
                                               int end) {
  const DevComm& comm = block.comm;
  const Placement placement(block);
  const Choices choices = own_choices(block);
  ROLLED for (u32 pair = begin * comm.top_k + lane_id(); pair < static_cast<u32>(end * comm.top_k);
              pair += kWarpSize) {
    const Record record = choices.record(pair / comm.top_k);
    const u32 slot = pair % comm.top_k, ordinal = record.ordinals(comm)[slot];
    u32 bin = record.bins()[slot];
    if (bin == kNobody) continue;
    if (block.args.layout == kPlain)
      bin = placement.first_bin[(placement.by_bin[bin] >> 16) + 1] - 1;
    record.ordinals(comm)[slot] = ordinal + earlier[bin];
  }
}

// Starts what routing will touch on its way from memory. The whole block calls it.
__device__ __forceinline__ void prefetch_ids(const Block& block) {
  const KernelArgs& args = block.args;
  if (!args.routes || !(args.phases & kNotify)) return;
  const i64 token_bytes = block.comm.top_k * args.id_bytes;
  prefetch_lines(static_cast<const char*>(args.ids) + block.first_token(blockIdx.x) * token_bytes,
                 block.tokens_in(blockIdx.x) * token_bytes);
  if (blockIdx.x == gridDim.x - 1) prefetch_lines(block.comm.expert_rows, 8 * args.experts);
  prefetch_lines(args.placement, 8 * (args.experts + block.comm.ranks));
}

// The whole block calls it, each worker once its slot is free. The last workers, which are the last
// to get other work, each take a run of tokens. `owners`, if given, gets the rank that each slot
// chose.
__device__ __forceinline__ void count_tokens(const Block& block, u16* owners = nullptr) {
  constexpr u32 kSlotWords = kSlotBytes / 4;
  const DevComm& comm = block.comm;
  const u32 bins = block.args.experts + comm.ranks, words = bins + comm.ranks;
  // A histogram lies in its worker's slot. One that is larger takes the slots of others too.
  const u32 pitch = round_up(words, kSlotWords);
  const int tokens = block.tokens_in(blockIdx.x);
  int warps = min(kWorkers, max(1, ceil_div(tokens * slot_stride(comm), 2 * kWarpSize)));
  if (rarely(pitch > kSlotWords)) {
    warps = min(warps, static_cast<int>(kWorkers * kSlotWords / pitch));
    __syncthreads();
  }
  const auto counts_of = [&](int number) {
    return block.scratch() + kWorkers * kSlotWords - (number + 1) * pitch;
  };

  const int number = kWorkers - 1 - own_warp();
  u32* totals = own_choices(block).counts();
  int begin = 0, end = 0;
  if (number >= 0 && number < warps) {
    u32* counts = counts_of(number);
    ROLLED for (u32 word = lane_id(); word < words; word += kWarpSize) { counts[word] = 0; }
    __syncwarp();
    const int run = ceil_div<u32>(tokens, warps);
    begin = min(tokens, number * run);
    end = min(tokens, begin + run);
    number_slots(block, {counts, counts + bins}, begin, end, owners);
    ROLLED for (u32 bin = lane_id(); warps == 1 && bin < bins; bin += kWarpSize) {
      totals[bin] = counts[bin];
    }
  }

  if (warps > 1) {
    __syncthreads();
    ROLLED for (u32 bin = threadIdx.x; bin < bins; bin += kThreads) {
      u32 total = 0;
      ROLLED for (int earlier = 0; earlier < warps; ++earlier) {
        u32& count = counts_of(earlier)[bin];
        const u32 own = count;
        count = total;
        total += own;
      }
      totals[bin] = total;
    }
    __syncthreads();
    if (begin > 0) shift_ordinals(block, counts_of(number), begin, end);
  }
  ptx::fence_async_shared();  // The scratch becomes slots again.
  __syncthreads();
}

}  // namespace hep
