// A low-latency dispatch. kGreet sends and kMove receives, in one launch or in two.
#include "roles/deliver.cuh"
#include "roles/push.cuh"
#include "roles/terms.cuh"
#include "route/announce.cuh"
#include "route/index.cuh"

namespace hep {

// Starts the channel's first rows on their way from memory, while their ids are worked through.
__device__ __forceinline__ void prefetch_tokens(const Block& block) {
  const Call& call = block.call;
  if (!call.pitch || warp_id() >= block.tokens_in(blockIdx.x)) return;
  const char* row = call.x + (block.first_token(blockIdx.x) + warp_id()) * call.x_stride;
  const int bytes = block.world.hidden * (call.fp8 & kCast ? kItemBytes : call.item_bytes);
  if (!is_ragged(row, bytes) && ptx::elect()) ptx::bulk_prefetch(row, bytes);
}

// Writes each token to every rank of this node that wants it, and once to the outbox for the rest.
__device__ __forceinline__ void push_tokens(const Block& block, Worker& worker) {
  const World& world = block.world;
  const int far_rank = world.first_rank == 0 ? world.node_size : 0;
  for_each_share(block, kSending, block.tokens_in(blockIdx.x), [&](int index, Span span) {
    const Holders holders(world, Route(block).owners(0, blockIdx.x, index),
                          [&](u32 rank) { return block.in_node(rank) ? rank : far_rank; });
    worker.clear();
    holders.for_each([&](bool has, int rank, int) {
      worker.append(has, has ? outgoing_slot(block, rank, 0, index).row : nullptr, rank);
    });
    stage_token(block, worker, block.first_token(blockIdx.x) + index, span, [&](int target) {
      return reinterpret_cast<u32*>(outgoing_slot(block, worker.tag(target), 0, index).note);
    });
  });
  worker.settle();
}

__device__ __forceinline__ bool put_tokens(const Block& block, int rank) {
  const int tokens = block.tokens_in(blockIdx.x);
  ROLLED for (int base = 0; base < tokens; base += kWarpSize) {
    const int index = base + lane_id();
    const bool wanted =
        index < tokens &&
        slots_within(block.world, Route(block).owners(0, blockIdx.x, index), rank, rank + 1);
    const auto put = [&](int first, int count) {
      return put_shelved(block, rank, 0, base + first, count);
    };
    if (!for_each_run(__ballot_sync(kAllLanes, wanted), put)) return false;
  }
  return true;
}

__device__ __forceinline__ void deliver_landed(const Block& block, Worker& worker) {
  const Route route(block);
  const Channel channel = route.channel(blockIdx.x);
  Counters& counters = *block.world.counters;
  for_each_share(block, kReceiving, channel.entries, [&](int job, Span span) {
    const HeldEntry entry(route, channel.first_entry + job);
    const Slot slot = landed_slot(block, entry.mailbox, block.index_at(entry.position));
    deliver_entry(block, worker, entry, slot.row, slot.note, span, kOnce, kAgain);
    count_arrivals(block, counters.dispatch_nvlink, counters.dispatch_rail,
                   lane_id() == 0 && span.begin == 0, entry.mailbox);
  });
  worker.reclaim();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    decode_dispatch(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  if (call.phases & kGreet) prefetch_tokens(block);
  const bool alive = block.open();
  const bool works = warp_id() < kWorkers;
  Worker worker(warp_id());

  if (alive && call.phases & kGreet) {
    if (call.routes) announce(block, Route(block).owners(0, blockIdx.x, 0));
    if (works) push_tokens(block, worker);
    greet_everyone(block, [&](int rank) { return put_tokens(block, rank); });
  }
  if (!(call.phases & kMove)) return;

  const bool skipped = !alive || !await_everyone(block) || !all_agree(block);
  if (call.routes) receive_routing(block, skipped, /*has_owners=*/true);
  if (works && !skipped) deliver_landed(block, worker);
  if (call.route) fill_gaps(block);
}

}  // namespace hep
