// A streamed combine: dispatch's path backwards, with a sum before each link.
#include "roles/balance.cuh"
#include "roles/sums.cuh"

namespace hep {

__device__ __forceinline__ bool send_home(const Block& block, Duty duty) {
  const World& world = block.world;
  return send(block, duty, Side::forwarder, Role::node_sum, {world.returns, world.returns_notes},
              {world.inbox, world.inbox_notes}, [&](const Link& link, int index) {
                return rail_slot(world, link.near, duty.channel(), index);
              });
}

__device__ __forceinline__ bool invite_forwarders(const Block& block, Duty duty) {
  return invite(block, duty, Side::home, [&](u32 position) {
    return await_stamp(block, Step::home_sum,
                       mark(block, Role::home_sum, duty.channel(), block.local(), position));
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    combine(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  Duty crew = read_crew(block);
  if (!block.open()) return;
  if constexpr (!Rail::kPresent) crew = balance(block, crew);
  if (!exchange_greetings(block) || !all_agree(block)) return;

  const Duty duty = own_duty(crew);
  const Role role = duty.role();
  if (role >= Role::rank_sum) retire(block, sum(block, duty));
  if (role == Role::herald && herald(block, crew)) drain(block, Role::node_sum);
  if constexpr (Rail::kPresent) {
    if (role == Role::send) send_home(block, duty);
    if (role == Role::invite) invite_forwarders(block, duty);
  }
}

}  // namespace hep
