// A normal combine: dispatch's path backwards, with a sum before each link.
#include "normal/balance.cuh"
#include "normal/sums.cuh"

namespace hep {

__device__ __forceinline__ bool send_to_sources(const Block& block, WarpRole warp) {
  const DevComm& comm = block.comm;
  return send(block, warp, Side::forwarder, Role::node_sum,
              {comm.return_buffer, comm.return_metadata}, {comm.recv_buffer, comm.recv_metadata},
              [&](const Link& link, int index) {
                return rail_slot(comm, link.local_ring, warp.channel(), index);
              });
}

__device__ __forceinline__ bool credit_forwarders(const Block& block, WarpRole warp) {
  return send_credits(block, warp, Side::source, [&](u32 position) {
    return await_tagged(
        block, Step::source_sum,
        progress_of(block, Role::source_sum, warp.channel(), block.local(), position));
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine(const __grid_constant__ DevComm comm, const __grid_constant__ KernelArgs args) {
  Block block(comm, args);
  WarpRole warp_map = read_warp_map(block);
  if (!block.open()) return;
  if constexpr (!Transport::kPresent) warp_map = balance_combine(block, warp_map);
  if (!exchange_notifies(block) || !all_agree(block)) return;

  const WarpRole warp = own_role(warp_map);
  const Role role = warp.role();
  // It returns, so that the compiler sees that no call comes near the sums: see `ptx::uniform`.
  if (role >= Role::rank_sum) return finish(block, sum(block, warp_map, warp));
  if (role == Role::signal && signal_progress(block, warp_map)) drain(block, Role::node_sum);
  if constexpr (Transport::kPresent) {
    if (role == Role::send) send_to_sources(block, warp);
    if (role == Role::credit) credit_forwarders(block, warp);
  }
}

}  // namespace hep
