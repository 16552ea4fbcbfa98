// A low-latency combine. kGreet sends and kMove receives, in one launch or in two.
#include "roles/push.cuh"
#include "roles/terms.cuh"

namespace hep {

// Sums each entry's rows into its home's slot, or into the outbox if its home is on another node.
__device__ __forceinline__ void push_sums(const Block& block, Worker& worker, Channel channel) {
  for_each_share(block, kSending, channel.entries, [&](int job, Span span) {
    const HeldEntry entry(Route(block), channel.first_entry + job);
    const Slot slot = outgoing_slot(block, entry.mailbox, entry.mailbox, block.index_at(entry.position));
    list_expert_rows(block, worker, entry);
    sum_rows(worker, slot.row, span, Terms::expert_rows, kAgain);
    if (block.call.note_pitch && span.begin == 0)
      return_values(block, entry, reinterpret_cast<float*>(slot.note));
  });
  worker.settle();
}

__device__ __forceinline__ bool put_sums(const Block& block, Channel channel, int rank) {
  ROLLED for (int base = 0; base < channel.entries; base += kWarpSize) {
    const bool real = base + lane_id() < channel.entries;
    const Entry entry = *Route(block).entry(channel.first_entry + (real ? base + lane_id() : 0));
    ROLLED for (u32 due = __ballot_sync(kAllLanes, real && entry.mailbox == rank); due; due &= due - 1) {
      const int index = block.index_at(__shfl_sync(kAllLanes, entry.position, __ffs(due) - 1));
      if (!put_shelved(block, rank, rank, index, 1)) return false;
    }
  }
  return true;
}

__device__ __forceinline__ void sum_landed(const Block& block, Worker& worker) {
  const World& world = block.world;
  Counters& counters = *block.world.counters;
  for_each_share(block, kReceiving, block.tokens_in(blockIdx.x), [&](int index, Span span) {
    const Holders holders(world, Route(block).owners(0, blockIdx.x, index), [](u32 rank) { return rank; });
    worker.clear();
    holders.for_each([&](bool has, int rank, int) {
      worker.append(has, landed_slot(block, rank, index).row, kUnitWeight);
      count_arrivals(block, counters.combine_nvlink, counters.combine_rail, has && span.begin == 0, rank);
    });
    const Result result = result_of(block, worker, block.first_token(blockIdx.x) + index);
    sum_rows(worker, result.row, span, Terms::partial_sums, kAgain);
    if (block.call.note_pitch && span.begin == 0)
      holders.collect(world, result.values, [&](u32 rank) {
        return reinterpret_cast<const float*>(landed_slot(block, rank, index).note);
      });
  });
  worker.reclaim();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    decode_combine(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  const Channel channel = Route(block).channel(blockIdx.x);
  if (!block.open()) return;
  const bool works = warp_id() < kWorkers;
  Worker worker(warp_id());

  if (call.phases & kGreet) {
    if (works) push_sums(block, worker, channel);
    greet_everyone(block, [&](int rank) { return put_sums(block, channel, rank); });
  }
  if (!(call.phases & kMove) || !await_everyone(block)) return;
  if (all_agree(block) && works) sum_landed(block, worker);
}

}  // namespace hep
