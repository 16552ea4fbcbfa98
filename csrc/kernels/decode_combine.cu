// A low-latency combine. kGreet sends and kMove receives, in one launch or in two.
#include "roles/push.cuh"
#include "roles/terms.cuh"
#include "roles/weights.cuh"

namespace hep {

// Where rank `local` of the node keeps the tip that `sender` gave about its token `index`.
__device__ __forceinline__ Tip& tip_at(const Block& block, int local, int sender, int index) {
  Tip* tips = at<Tip>(block.shared.regions[local], block.world.tips + block.parity());
  return tips[push_slot(block, sender, index)];
}

// Where to write a sum for `home`: in its inbox, or across nodes in its part of the outbox.
__device__ __forceinline__ Slot outgoing_slot(const Block& block, int home, int index) {
  if (Rail::kPresent && !block.in_node(home))
    return push_outbox(block).slot(block.call, block.world.region, push_slot(block, home, index));
  return push_inbox(block, block.world.rank)
      .slot(block.call, block.shared.regions[home - block.world.first_rank],
            push_slot(block, block.world.rank, index));
}

// Sums each entry's rows into its home's slot. Only a home in this node gets a tip, and may read a
// row in place. For the others the sum goes into the outbox.
__device__ __forceinline__ bool push_sums(const Block& block, Worker& worker, Channel channel) {
  const World& world = block.world;
  const bool weighs = block.call.phases & kWeigh;
  bool ok = true;
  for_each_share(block, kSending, channel.entries, /*rounds=*/2, [&](int job, Span span) {
    const HeldEntry entry(Route(block), channel.first_entry + job);
    const int home = entry.mailbox, index = block.index_at(entry.position);
    const Slot slot = outgoing_slot(block, home, index);
    const bool near = !Rail::kPresent || block.in_node(home);
    list_expert_rows(block, worker, entry, /*by_slot=*/weighs);
    const bool home_weighs = weighs && near && worker.count == 1;
    ok = ok && (!weighs || home_weighs || weigh_list(block, worker, home, index));
    if (!ok) return;
    Tip tip = tip_for(block, worker, home == world.rank, 0);
    if (home_weighs) {
      tip.weight = worker.tag(0);
      __syncwarp();
      worker.tag(0) = kUnitWeight;
    }
    if (near && lane_id() == 0) tip_at(block, home - world.first_rank, world.rank, index) = tip;
    if (!near || tip.place == Tip::kSummed)
      sum_rows(worker, slot.row, span, Terms::expert_rows, kOnce);
    if (block.call.note_pitch && span.begin == 0)
      return_values(block, entry, reinterpret_cast<float*>(slot.note));
  });
  worker.settle();
  return ok;
}

__device__ __forceinline__ bool put_sums(const Block& block, Channel channel, int rank) {
  ROLLED for (int base = 0; base < channel.entries; base += kWarpSize) {
    const bool real = base + lane_id() < channel.entries;
    const Entry entry = *Route(block).entry(channel.first_entry + (real ? base + lane_id() : 0));
    ROLLED for (u32 due = __ballot_sync(kAllLanes, real && entry.mailbox == rank); due;
                due &= due - 1) {
      const int index = block.index_at(__shfl_sync(kAllLanes, entry.position, __ffs(due) - 1));
      if (!put_shelved(block, rank, push_outbox(block), rank, index, 1)) return false;
    }
  }
  return true;
}

__device__ __forceinline__ void sum_landed(const Block& block, Worker& worker) {
  const World& world = block.world;
  Counters& counters = *block.world.counters;
  const int tokens = block.tokens_in(blockIdx.x);
  for_each_share(block, kReceiving, tokens, /*rounds=*/1, [&](int index, Span span) {
    const Holders holders(world, Route(block).owners(0, blockIdx.x, index),
                          [](u32 rank) { return rank; });
    worker.clear();
    holders.for_each([&](bool has, int rank, int) {
      Tip tip{has ? Tip::kSummed : Tip::kNone, kUnitWeight, 0};
      if (has && (!Rail::kPresent || block.in_node(rank)))
        tip = tip_at(block, block.local(), rank, index);
      if (block.call.phases & kWeigh && tip.weight < kMaxTopK)
        tip.weight = landed_weights(block, world.rank, index)[tip.weight];
      const char* row = tip.place == Tip::kInPlace
                            ? expert_rows_of(block, rank - world.first_rank) + tip.offset
                            : landed_slot(block, rank, index).row;
      worker.append(tip.place != Tip::kNone, row, tip.weight);
      count_arrivals(block, counters.combine_nvlink, counters.combine_rail,
                     tip.place != Tip::kNone && span.begin == 0, rank);
    });
    const Result result = result_of(block, worker, block.first_token(blockIdx.x) + index);
    sum_rows(worker, result.row, span, Terms::partial_sums, kOnce);
    if (block.call.note_pitch && span.begin == 0)
      holders.collect(world, result.values, [&](u32 rank) {
        return reinterpret_cast<const float*>(landed_slot(block, rank, index).note);
      });
  });
  worker.reclaim();
}

// Tells the ranks that lent a buffer that this block has read it. A rank that lent one then waits
// for that from its node, so that its caller may refill it. The whole block calls it.
__device__ __forceinline__ void return_buffers(const Block& block) {
  const World& world = block.world;
  const int local = threadIdx.x;
  __syncthreads();
  if (local >= world.node_size || local == block.local()) return;
  if (block.shared.lent[local])
    set_flag(block, local, flag_offset(block, world.hello, block.local(), blockIdx.x));
  if (block.call.lends)
    await_flag(block, flag_offset(block, world.hello, local, blockIdx.x), world.first_rank + local,
               false);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    decode_combine(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  const Channel channel = Route(block).channel(blockIdx.x);
  const LaneGuard lane(block);
  if (!block.open() || !lane.enter(block)) return;
  Worker worker(own_warp());
  const bool works = worker.number < kWorkers;

  if (call.phases & kGreet) {
    if (call.phases & kWeigh && !send_weights(block)) return;
    if (!works) push_heading(block);
    if (!all_in_block(!works || push_sums(block, worker, channel))) return;
    greet_everyone(block, [&](int rank) { return put_sums(block, channel, rank); });
  }
  if (!(call.phases & kMove)) return;
  prefetch_lines(Route(block).owners(0, blockIdx.x, 0),
                 2 * block.tokens_in(blockIdx.x) * slot_stride(world));
  if (call.phases & kWeigh)
    prefetch_lines(landed_weights(block, world.rank, 0),
                   weight_bytes(world, block.tokens_in(blockIdx.x)));
  if (!hear_everyone(block)) return;
  if (works) sum_landed(block, worker);
  return_buffers(block);
}

}  // namespace hep
