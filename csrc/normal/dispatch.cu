// A normal dispatch. Rows go to the send buffer, across a rail once for each node, and are pulled
// from there by each rank that wants them.
//
// A call that sizes its output is two launches: kNotify | kCount, then kMove. Whichever first
// gets memory for the route fills it in. Other calls are one launch.
#include "normal/balance.cuh"
#include "normal/receive.cuh"
#include "notify/count.cuh"
#include "notify/index.cuh"

namespace hep {

__device__ __forceinline__ bool send_to_forwarders(const Block& block, WarpRole warp) {
  const DevComm& comm = block.comm;
  const Area from{block.args.zero_copy ? block.args.x - comm.region : comm.send_buffer,
                  comm.send_metadata};
  const int first = block.first_token(warp.channel());
  if (!send(block, warp, Side::source, Role::stage, {comm.recv_buffer, comm.recv_metadata}, from,
            [&](const Link&, int index) { return first + index; }))
    return false;
  // The caller may refill a zero-copy buffer as soon as this kernel ends.
  ROLLED for (int link = 0; block.args.zero_copy && link < forwarder_link_count(comm); ++link) {
    if (!transport_of(block, warp.channel()).flush(block.wait, comm.forwarder_links[link].peer))
      return false;
  }
  return true;
}

__device__ __forceinline__ bool credit_sources(const Block& block, WarpRole warp) {
  return send_credits(block, warp, Side::forwarder, [&](u32 position) {
    return await_node(block, Step::forward, Role::receive, warp.channel(), position);
  });
}

__device__ __forceinline__ void move_rows(const Block& block) {
  const WarpRole warp_map = balance_dispatch(block, read_warp_map(block));
  const WarpRole warp = own_role(warp_map);
  const Role role = warp.role();
  const int warps = group_size(warp_map, warp);
  if (role == Role::stage) finish(block, stage(block, warp, warps));
  if (role == Role::receive) finish(block, receive(block, warp, warps));
  if (role == Role::signal && signal_progress(block, warp_map)) drain(block, Role::receive);
  if constexpr (Transport::kPresent) {
    if (role == Role::send) send_to_forwarders(block, warp);
    if (role == Role::credit) credit_sources(block, warp);
    if (role == Role::rdma_receive) finish(block, rdma_receive(block, warp));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch(const __grid_constant__ DevComm comm, const __grid_constant__ KernelArgs args) {
  Block block(comm, args);
  prefetch_ids(block);
  bool alive = block.open();
  if (alive && args.phases & kNotify) {
    if (args.routes) count_tokens(block);
    alive = exchange_notifies(block);
  }
  // A broken executor's routing is empty too, since kernels that the caller has queued will read
  // it.
  const bool skipped = !alive || !all_agree(block);
  if (args.routes) receive_routing(block, skipped);
  if (args.phases & kCount) {
    if (!skipped) prestage(block);
    return;
  }
  if (args.route) fill_gaps(block);
  if (!alive || (skipped && !args.routes)) void_ids(block);
  if (!skipped) move_rows(block);
}

}  // namespace hep
