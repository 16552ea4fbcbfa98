// A low-latency dispatch. kNotify sends and kMove receives, in one launch or in two.
#include "low_latency/slots.cuh"
#include "normal/receive.cuh"
#include "notify/count.cuh"
#include "notify/index.cuh"

namespace hep {

// Starts the channel's first rows on their way from memory, while the block opens.
__device__ __forceinline__ void prefetch_tokens(const Block& block) {
  const KernelArgs& args = block.args;
  if (!args.pitch || own_warp() >= block.tokens_in(blockIdx.x)) return;
  const char* row = args.x + (block.first_token(blockIdx.x) + own_warp()) * args.x_stride;
  const int bytes = given_bytes(args, block.comm.hidden);
  if (!is_unaligned(row, bytes) && ptx::elect()) ptx::bulk_prefetch(row, bytes);
}

// Starts to store each token once, in its slot on this rank, for the node's ranks and the NIC.
__device__ __forceinline__ void stage_channel(const Block& block, Worker& worker) {
  for_each_share(block, kSending, block.tokens_in(blockIdx.x), /*rounds=*/1,
                 [&](int index, Span span) {
                   stage_tokens(block, worker, block.first_token(blockIdx.x) + index, 1, span,
                                own_slot(block, block.comm.rank, index));
                 });
}

// A warp sends a rank of another node the tokens that chose it.
__device__ __forceinline__ bool post_tokens(const Block& block, const Transport& transport,
                                            int rank) {
  const DevComm& comm = block.comm;
  const Outgoing from{comm.token_slots, comm.rank, block.args.routes ? record_bytes(comm) : 0};
  return post_slots(block, transport, rank, from, [&](int channel, int index) {
    return index < block.tokens_in(channel) &&
           slots_within(comm, Route(block).owners(0, channel, index), rank, rank + 1);
  });
}

// Pulls rows within the node, as many at once as shared memory holds. Others have landed here.
__device__ __forceinline__ void receive_tokens(const Block& block, Worker& worker,
                                               Channel channel) {
  const Route route(block);
  Counters& counters = *block.comm.counters;
  const int most = min(kWarpSize, kSlotBytes / received_stride(block.args, block.args.pitch));
  const auto receive = [&](int job, int count, Span span) {
    const Entry entry = *route.entry(channel.first_entry + job + own_job(count));
    const bool in_node = !Transport::kPresent || block.in_node(entry.segment);
    const int holder = in_node ? entry.segment - block.comm.first_rank : block.local();
    const Slot slot = slot_on(block, holder, entry.segment, block.index_at(entry.position));
    receive_entries(block, worker, channel.first_entry + job, count, slot, span);
    count_arrivals(block, counters.dispatch_nvlink, counters.dispatch_rail,
                   lane_id() < count && span.begin == 0, entry.segment);
  };
  for_each_batch(block, kReceiving, ptx::uniform(channel.entries), /*rounds=*/1, most, receive);
  worker.reclaim();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    low_latency_dispatch(const __grid_constant__ DevComm comm,
                         const __grid_constant__ KernelArgs args) {
  Block block(comm, args);
  if (args.phases & kNotify) prefetch_tokens(block);
  prefetch_ids(block);
  const WorkspaceGuard guard(block);
  const bool alive = block.open() && guard.enter(block);
  Worker worker(own_warp());
  const bool works = worker.number < kWorkers;

  if (alive && args.phases & kNotify) {
    if (works) stage_channel(block, worker);
    if (args.routes) {
      worker.reclaim();
      count_tokens(block, Route(block).owners(0, blockIdx.x, 0));
      push_routing(block, comm.rank, own_choices(block), block.tokens_in(blockIdx.x), 0,
                   comm.ranks);
    }
    if (!works) push_headers(block);
    worker.settle();
    __syncthreads();
    notify_all(block, [&](const Transport& transport, int rank) {
      return post_tokens(block, transport, rank);
    });
  }
  if (!(args.phases & kMove)) return;

  const bool skipped = !alive || !await_all(block);
  Channel channel{};
  if (args.routes)
    channel = receive_routing</*normal=*/false>(block, skipped);
  else if (!skipped)
    channel = Route(block).channel(blockIdx.x);
  if (works && !skipped) receive_tokens(block, worker, channel);
  if (args.route) fill_gaps(block);
  if (skipped && !args.routes) void_ids(block);
}

}  // namespace hep
