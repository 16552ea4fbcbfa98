// A streamed dispatch. Rows go to the outbox, across a rail once for each node, and are pulled from
// there by each rank that wants them.
//
// A call that sizes its output is two launches: kGreet | kCount, then kMove. Whichever first
// gets memory for the route fills it in. Other calls are one launch.
#include "roles/deliver.cuh"
#include "route/announce.cuh"
#include "route/index.cuh"

namespace hep {

__device__ __forceinline__ bool send_to_forwarders(const Block& block, Duty duty) {
  const World& world = block.world;
  const Area from{block.call.lends ? block.call.x - world.region : world.outbox,
                  world.outbox_notes};
  const int first = block.first_token(duty.channel());
  if (!send(block, duty, Side::home, Role::stage, {world.inbox, world.inbox_notes}, from,
            [&](const Link&, int index) { return first + index; }))
    return false;
  // The caller may refill a zero-copy buffer as soon as this kernel ends.
  ROLLED for (int link = 0; block.call.lends && link < home_link_count(world); ++link) {
    if (!rail_of(block, duty.channel()).flush(block.watch, world.home_links[link].peer))
      return false;
  }
  return true;
}

__device__ __forceinline__ bool invite_sources(const Block& block, Duty duty) {
  return invite(block, duty, Side::forwarder, [&](u32 position) {
    return await_node(block, Step::forward, Role::deliver, duty.channel(), position);
  });
}

__device__ __forceinline__ void move_rows(const Block& block) {
  const Duty crew = read_crew(block), duty = own_duty(crew);
  const Role role = duty.role();
  if (role == Role::stage) retire(block, stage(block, duty));
  if (role == Role::deliver) retire(block, deliver(block, duty));
  if (role == Role::herald && herald(block, crew)) drain(block, Role::deliver);
  if constexpr (Rail::kPresent) {
    if (role == Role::send) send_to_forwarders(block, duty);
    if (role == Role::invite) invite_sources(block, duty);
    if (role == Role::relay) retire(block, relay(block, duty));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    dispatch(const __grid_constant__ World world, const __grid_constant__ Call call) {
  Block block(world, call);
  prefetch_ids(block);
  bool alive = block.open();
  if (alive && call.phases & kGreet) {
    if (call.routes) announce(block);
    alive = exchange_greetings(block);
  }
  // A broken executor's routing is empty too, since kernels that the caller has queued will read
  // it.
  const bool skipped = !alive || !all_agree(block);
  if (call.routes) receive_routing(block, skipped);
  if (call.phases & kCount) {
    if (!skipped) stage_lead(block);
    return;
  }
  if (call.route) fill_gaps(block);
  if (!alive) void_ids(block);
  if (!skipped) move_rows(block);
}

}  // namespace hep
