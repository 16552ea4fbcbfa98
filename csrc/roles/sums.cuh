// Combine's three sums: over a rank's experts, over a node's ranks, and at home over the nodes.
#pragma once

#include "roles/rails.cuh"
#include "roles/terms.cuh"

namespace hep {

// What a rank tells the forwarder about its partial sum for a token: where to read it.
struct alignas(16) Tip {
  enum Place : u32 { kNone, kRing, kInPlace } place;
  u32 weight;
  i64 offset;  // In the rank's region, or from the start of its experts' output.
};

// A token's first slot among a forwarder's tips, and among its values.
__device__ __forceinline__ i64 first_tip(const World& world, int stream, int channel, int index) {
  return ((static_cast<i64>(stream) * gridDim.x + channel) * world.channel_tokens + index) * world.top_k;
}

// Sums each entry's rows into this rank's ring, for the forwarder to pull. A lone row stays where it
// is if the forwarder can reach it: when that is this rank, or the row is in a zero-copy buffer.
__device__ __forceinline__ bool rank_sum(const Block& block, Duty duty) {
  const World& world = block.world;
  const Call& call = block.call;
  const Route route(block);
  const Channel channel = route.channel(duty.channel());
  const bool uses_ring = call.pitch && !(call.origin && call.layout == kPlain);
  Worker worker(duty.worker());
  for (int job; (job = draw(block, duty.team())) < channel.entries;) {
    const bool wraps = uses_ring && job >= world.nvlink_depth;
    const Entry evicted = *route.entry(channel.first_entry + job - (wraps ? world.nvlink_depth : 0));
    const HeldEntry entry(route, channel.first_entry + job);
    reach(block, entry.position);
    list_expert_rows(block, worker, entry);
    // An entry waits for its place even if it leaves it empty, so the next need only wait for it.
    if (wraps && !await_mark(block, Step::rank_sum, Role::node_sum, duty.channel(), evicted.via,
                             evicted.position))
      return false;

    Tip tip{Tip::kNone, kUnitWeight, 0};
    if (call.pitch && worker.count == 1 && (call.origin || entry.via == block.local())) {
      tip = {Tip::kInPlace, worker.tag(0), worker.row(0) - call.x};
    } else if (call.pitch && worker.count > 0) {
      const i64 slot = duty.channel() * world.nvlink_depth + job % world.nvlink_depth;
      tip = {Tip::kRing, kUnitWeight, world.ring + slot * call.pitch};
      sum_expert_rows(worker, world.region + tip.offset, whole_row(block));
    }

    char* forwarder = block.shared.regions[entry.via];
    const i64 tips = first_tip(world, entry.mailbox, duty.channel(), block.index_at(entry.position));
    const int slot = entry.first_slot();
    if (lane_id() == 0) at<Tip>(forwarder, world.tips)[tips + slot] = tip;
    if (rarely(call.note_pitch)) return_values(block, entry, at<float>(forwarder, world.values) + tips);
    worker.settle();
  }
  return true;
}

// Lists the partial sums that this node's ranks hold for a token. Adds those of peers to `pulled`.
__device__ __forceinline__ bool list_node_terms(const Block& block, Worker& worker, Holders holders,
                                                int channel, u32 position, i64 tips, u32& pulled) {
  bool ok = true;
  worker.clear();
  holders.for_each([&](bool has, u32 local, int slot) {
    Tip tip{Tip::kNone, 0, 0};
    const char* base = nullptr;
    ok = ok && await_mark(block, Step::node_sum, Role::rank_sum, channel, local, position, has);
    if (has && ok) {
      tip = at<Tip>(block.world.region, block.world.tips)[tips + slot];
      const char* in_place = local == block.local() ? block.call.x : block.shared.origins[local];
      base = tip.place == Tip::kRing ? block.shared.regions[local] : in_place;
    }
    pulled += __popc(__ballot_sync(kAllLanes, tip.place != Tip::kNone && local != block.local()));
    worker.append(tip.place != Tip::kNone, base + tip.offset, tip.weight);
  });
  return ok;
}

// Waits for room for a node's sum: in the ring that the rail sends from, or for this rank's own
// tokens, by the bypass, in the ring that it would have landed in.
__device__ __forceinline__ bool await_node_slot(const Block& block, int stream, int source, int channel,
                                                int index, Result& slot) {
  const World& world = block.world;
  const bool own = stream == world.own_stream;
  const Area area = own ? Area{world.returns, world.returns_notes} : Area{world.inbox, world.inbox_notes};
  const i64 place = rail_slot(world, own ? world.node : stream, channel, index);
  slot = {world.region + area.row(block.call, place), at<float>(world.region, area.note(block.call, place))};
  const int evicted = index - world.chunk_tokens * world.rail_depth;
  if (!own)
    return await_invitation(block, Side::forwarder, stream, source, channel, index / world.chunk_tokens);
  return evicted < 0 || await_mark(block, Step::node_sum, Role::home_sum, channel, block.local(), block.position(evicted));
}

// The source of a stream. The links start after this rank's own stream, and wrap round.
__device__ __forceinline__ int source_of(const World& world, int stream) {
  if (stream == world.own_stream) return world.rank;
  const int link = stream - world.own_stream - 1;
  return world.forward_links[link < 0 ? link + world.streams : link].peer;
}

// Sums the node's partial sums for each token that this rank forwards. On one node that is the result.
__device__ __forceinline__ bool node_sum(const Block& block, Duty duty) {
  const World& world = block.world;
  const Route route(block);
  const int channel = duty.channel();
  const int streams = Rail::kPresent ? world.streams : 1;
  const int jobs = Rail::kPresent ? route.channel(channel).longest * streams : block.tokens_in(channel);
  Worker worker(duty.worker());
  u32 pulled = 0;
  for (int job; (job = draw(block, duty.team())) < jobs;) {
    const int index = job / streams, stream = job % streams;
    const int source = Rail::kPresent ? source_of(world, stream) : world.rank;
    const u32 position = block.position(index, source);
    reach(block, position);
    const Holders holders(world, route.owners(stream, channel, index), [&](u32 rank) {
      return block.in_node(rank) ? rank - world.first_rank : kNobody;
    });
    if (Rail::kPresent && holders.none()) continue;

    const i64 tips = first_tip(world, stream, channel, index);
    if (!list_node_terms(block, worker, holders, channel, position, tips, pulled)) return false;
    Result result;
    if constexpr (!Rail::kPresent)
      result = result_of(block, worker, block.first_token(channel) + index);
    else if (!await_node_slot(block, stream, source, channel, index, result))
      return false;
    sum_rows(worker, result.row, whole_row(block), Terms::partial_sums, kAgain,
                                  Rail::kPresent ? kAgain : kOnce);
    if (rarely(block.call.note_pitch))
      holders.collect(world, result.values, [&](u32) { return at<float>(world.region, world.values) + tips; });
    if constexpr (Rail::kPresent) worker.settle();
  }
  tally_up(&world.counters->combine_nvlink, pulled);
  return true;
}

// Sums the nodes' sums for each of this rank's tokens.
__device__ __forceinline__ bool home_sum(const Block& block, Duty duty) {
  const World& world = block.world;
  const Area returns{world.returns, world.returns_notes};
  const int channel = duty.channel();
  Worker worker(duty.worker());
  u32 landed = 0;
  for (int index; (index = draw(block, duty.team())) < block.tokens_in(channel);) {
    reach(block, block.position(index));
    const Holders holders(world, Route(block).owners(world.own_stream, channel, index),
                          [&](u32 rank) { return world.node_of[rank]; });
    bool ok = true;
    worker.clear();
    holders.for_each([&](bool has, int node, int) {
      const bool far = has && node != world.node;
      const int link = node - world.node - 1 + (node < world.node ? world.nodes : 0);
      ok = ok &&
           await_mark(block, Step::home_sum, Role::node_sum, channel, block.local(),
                      block.position(index, world.rank), has && !far) &&
           await_chunk(block, Side::home, node, far ? world.home_links[link].peer : 0, channel,
                       index / world.chunk_tokens, far);
      landed += __popc(__ballot_sync(kAllLanes, far));
      worker.append(has, world.region + returns.row(block.call, rail_slot(world, node, channel, index)),
                    kUnitWeight);
    });
    if (!ok) return false;

    const Result result = result_of(block, worker, block.first_token(channel) + index);
    sum_rows(worker, result.row, whole_row(block), Terms::rows, kAgain, kOnce);
    if (rarely(block.call.note_pitch))
      holders.collect(world, result.values, [&](u32 node) {
        return at<float>(world.region, returns.note(block.call, rail_slot(world, node, channel, index)));
      });
  }
  tally_up(&world.counters->combine_rail, block.call.pitch ? landed : 0);
  return true;
}

}  // namespace hep
