// A low-latency dispatch. kGreet sends and kMove receives, in one launch or in two.
#include "roles/deliver.cuh"
#include "roles/push.cuh"
#include "route/announce.cuh"
#include "route/index.cuh"

namespace hep {

// Starts the channel's first rows on their way from memory, while the block opens.
__device__ __forceinline__ void prefetch_tokens(const Block& block) {
  const Call& call = block.call;
  if (!call.pitch || own_warp() >= block.tokens_in(blockIdx.x)) return;
  const char* row = call.x + (block.first_token(blockIdx.x) + own_warp()) * call.x_stride;
  const int bytes = block.world.hidden * (call.fp8 & kCast ? kItemBytes : call.item_bytes);
  if (!is_ragged(row, bytes) && ptx::elect()) ptx::bulk_prefetch(row, bytes);
}

// Starts to store each token once, in its slot on this rank, for the node's ranks and the NIC.
__device__ __forceinline__ void stage_tokens(const Block& block, Worker& worker) {
  for_each_share(block, kSending, block.tokens_in(blockIdx.x), /*rounds=*/1,
                 [&](int index, Span span) {
                   stage_token(block, worker, block.first_token(blockIdx.x) + index, span,
                               landed_slot(block, block.world.rank, index));
                 });
}

__device__ __forceinline__ bool put_tokens(const Block& block, int rank) {
  const int tokens = block.tokens_in(blockIdx.x);
  ROLLED for (int base = 0; base < tokens; base += kWarpSize) {
    const int index = base + lane_id();
    const bool wanted =
        index < tokens &&
        slots_within(block.world, Route(block).owners(0, blockIdx.x, index), rank, rank + 1);
    const auto put = [&](int first, int count) {
      return put_shelved(block, rank, push_inbox(block, block.world.rank), block.world.rank,
                         base + first, count);
    };
    if (!for_each_run(__ballot_sync(kAllLanes, wanted), put)) return false;
  }
  return true;
}

__device__ __forceinline__ void deliver_landed(const Block& block, Worker& worker) {
  const Route route(block);
  const Channel channel = route.channel(blockIdx.x);
  Counters& counters = *block.world.counters;
  for_each_share(block, kReceiving, channel.entries, /*rounds=*/2, [&](int job, Span span) {
    const HeldEntry entry(route, channel.first_entry + job);
    const bool near = !Rail::kPresent || block.in_node(entry.mailbox);
    const int holder = near ? entry.mailbox - block.world.first_rank : block.local();
    const Slot slot = push_inbox(block, entry.mailbox)
                          .slot(block.call, block.shared.regions[holder],
                                push_slot(block, entry.mailbox, block.index_at(entry.position)));
    deliver_entry(block, worker, entry, slot, span);
    count_arrivals(block, counters.dispatch_nvlink, counters.dispatch_rail,
                   lane_id() == 0 && span.begin == 0, entry.mailbox);
  });
  worker.reclaim();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    decode_dispatch(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  if (call.phases & kGreet) prefetch_tokens(block);
  prefetch_ids(block);
  const LaneGuard lane(block);
  const bool alive = block.open() && lane.enter(block);
  Worker worker(own_warp());
  const bool works = worker.number < kWorkers;

  if (alive && call.phases & kGreet) {
    if (works) stage_tokens(block, worker);
    if (call.routes) {
      worker.reclaim();
      announce(block, Route(block).owners(0, blockIdx.x, 0));
      push_routing(block);
    }
    if (!works) push_heading(block);
    worker.settle();
    __syncthreads();
    greet_everyone(block, [&](int rank) { return put_tokens(block, rank); });
  }
  if (!(call.phases & kMove)) return;

  const bool skipped = !alive || !hear_everyone(block);
  if (call.routes) receive_routing(block, skipped, /*has_owners=*/true);
  if (works && !skipped) deliver_landed(block, worker);
  if (call.route) fill_gaps(block);
}

}  // namespace hep
