// Combine's three sums: over a rank's experts, over a node's ranks, and at home over the nodes.
#pragma once

#include "roles/rails.cuh"
#include "roles/terms.cuh"

namespace hep {

// A token's first place among a forwarder's tips. They and its values go by slot, but where ranks
// can be masked by the rank that writes them, so that one which wakes up late spoils only its own.
__device__ __forceinline__ i64 first_tip(const World& world, int stream, int channel, int index) {
  return ((static_cast<i64>(stream) * gridDim.x + channel) * world.channel_tokens + index) *
         (kMasking ? world.node_size : world.top_k);
}

__device__ __forceinline__ Tip& tip_in(const World& world, char* region, i64 first, int local,
                                       int slot) {
  return at<Tip>(region, world.tips)[first + (kMasking ? local : slot)];
}

__device__ __forceinline__ float* values_in(const World& world, char* region, i64 first,
                                            int local) {
  return at<float>(region, world.values) + (kMasking ? (first + local) * world.top_k : first);
}

// Whether the forwarder should sum its own rank's rows on its way, which spares the ring a sum.
// That costs it a trip, so the rows must be wide, and it must not get much of a busy rank's work.
// They must open its list, so the rank must be among the first holders.
__device__ __forceinline__ bool nests(const Block& block, int rows) {
  constexpr int kMostRows = 4;
  return block.call.pitch > 2 * kTileBytes && rows <= kMostRows && block.local() < kWarpSize;
}

// Each role's function takes job number `job`, waits for its terms and for room, and fills the
// worker's list. It sets `out` if there is anything to sum, and returns false if a wait failed.

// A rank's sum of an entry's rows goes into its ring, for the forwarder to pull.
__device__ __forceinline__ bool rank_sum(const Block& block, Worker& worker, int channel,
                                         const Shift& shift, int job, KnownMarks& credits,
                                         char*& out) {
  const World& world = block.world;
  const Call& call = block.call;
  const Route route(block);
  const int first_entry = shift.first_entry;
  const bool uses_ring = call.pitch && !(call.lends && call.layout == kPlain);
  const bool wraps = uses_ring && job >= world.nvlink_depth;
  const Entry evicted = *route.entry(first_entry + job - (wraps ? world.nvlink_depth : 0));
  const HeldEntry entry(route, first_entry + job);
  route.look_ahead(first_entry, shift.jobs, job);
  worker.settle();  // The last sum has been landing while this entry was on its way.
  reach(block, entry.position);
  list_expert_rows(block, worker, entry);
  // An entry waits for its place even if it leaves it empty, so the next need only wait for it.
  if (wraps &&
      !credits.await(block, Step::rank_sum, Role::node_sum, channel, evicted.via, evicted.position))
    return false;

  const i64 place = channel * world.nvlink_depth + static_cast<u32>(job) % world.nvlink_depth;
  Tip tip = tip_for(block, worker, entry.via == block.local(), world.ring + place * call.pitch);
  if (tip.place == Tip::kSummed && entry.via == block.local() && nests(block, worker.count))
    tip = {Tip::kEntry, kUnitWeight, first_entry + job};
  if (tip.place == Tip::kSummed) out = world.region + tip.offset;

  char* forwarder = block.shared.regions[entry.via];
  const i64 tips = first_tip(world, entry.mailbox, channel, block.index_at(entry.position));
  const int slot = entry.first_slot();
  if (lane_id() == 0) tip_in(world, forwarder, tips, block.local(), slot) = tip;
  if (rarely(call.note_pitch))
    return_values(block, entry, values_in(world, forwarder, tips, block.local()));
  return true;
}

// Lists the partial sums that this node's ranks hold for a token.
__device__ __forceinline__ bool list_node_terms(const Block& block, Worker& worker, Holders holders,
                                                int channel, u32 position, i64 tips) {
  bool ok = true;
  worker.clear();
  holders.for_each([&](bool has, u32 local, int slot) {
    Tip tip{Tip::kNone, 0, 0};
    const char* base = nullptr;
    ok = ok && await_stamp(block, Step::node_sum,
                           mark(block, Role::rank_sum, channel, local, position), has);
    if (has && ok) {
      tip = tip_in(block.world, block.world.region, tips, local, slot);
      base = tip.place == Tip::kSummed ? block.shared.regions[local] : expert_rows_of(block, local);
    }
    count_lanes(block.world.counters->combine_nvlink,
                tip.place != Tip::kNone && local != block.local());
    if (const u32 lanes = __ballot_sync(kAllLanes, tip.place == Tip::kEntry)) {
      const int number = __shfl_sync(kAllLanes, static_cast<int>(tip.offset), __ffs(lanes) - 1);
      list_expert_rows(block, worker, HeldEntry(Route(block), number));
      worker.inner = worker.count;
    }
    worker.append(tip.place != Tip::kNone, tip.place == Tip::kEntry ? nullptr : base + tip.offset,
                  tip.weight);
  });
  return ok;
}

// Waits for room for a node's sum: in the ring that the rail sends from, or for this rank's own
// tokens, by the bypass, in the ring that it would have landed in.
__device__ __forceinline__ bool await_node_slot(const Block& block, int stream, int source,
                                                int channel, int index, Result& result) {
  const World& world = block.world;
  const bool own = stream == world.own_stream;
  const int ring = own ? world.node : stream;
  const Area area = ring_area(
      block, own ? Area{world.returns, world.returns_notes} : Area{world.inbox, world.inbox_notes},
      ring);
  const Slot slot = area.slot(block.call, world.region, rail_slot(world, ring, channel, index));
  result = {slot.row, at<float>(slot.note, 0)};
  const int evicted = index - world.chunk_tokens * world.rail_depth;
  const int chunk = chunk_of(world, index);
  const Awaited room =
      own ? mark(block, Role::home_sum, channel, block.local(), block.position(evicted))
          : word_of(world, Side::forwarder, stream, source, channel, chunk);
  return !needs_invitation(world, chunk) || await_stamp(block, Step::node_sum, room);
}

// The source of a stream. The links start after this rank's own stream, and wrap round.
__device__ __forceinline__ int source_of(const World& world, int stream) {
  if (stream == world.own_stream) return world.rank;
  if (kMasking) return stream;
  const int link = stream - world.own_stream - 1;
  return world.forward_links[link < 0 ? link + world.streams : link].peer;
}

// A node's sum for a token that this rank forwards. On one node that is the result.
__device__ __forceinline__ bool node_sum(const Block& block, Worker& worker, int channel, u32 job,
                                         char*& out) {
  const World& world = block.world;
  const u32 streams = Rail::kPresent ? stream_count(world) : 1;
  const int index = job / streams, stream = stream_at(world, job % streams);
  const int source = Rail::kPresent ? source_of(world, stream) : world.rank;
  const u32 position = block.position(index, source);
  reach(block, position);
  const Holders holders(world, Route(block).owners(stream, channel, index), [&](u32 rank) {
    return block.in_node(rank) ? rank - world.first_rank : kNobody;
  });
  if (Rail::kPresent && holders.none()) return true;

  const i64 tips = first_tip(world, stream, channel, index);
  if (!list_node_terms(block, worker, holders, channel, position, tips)) return false;
  Result result;
  if constexpr (!Rail::kPresent)
    result = result_of(block, worker, block.first_token(channel) + index);
  else if (!await_node_slot(block, stream, source, channel, index, result))
    return false;
  out = result.row;
  if (rarely(block.call.note_pitch))
    holders.collect(world, result.values,
                    [&](u32 local) { return values_in(world, world.region, tips, local); });
  return true;
}

// The sum of the nodes' sums for one of this rank's tokens.
__device__ __forceinline__ bool home_sum(const Block& block, Worker& worker, int channel, int index,
                                         char*& out) {
  const World& world = block.world;
  const auto returned = [&](int node) {
    return ring_area(block, {world.returns, world.returns_notes}, node)
        .slot(block.call, world.region, rail_slot(world, node, channel, index));
  };
  reach(block, block.position(index));
  const Holders holders(world, Route(block).owners(world.own_stream, channel, index),
                        [&](u32 rank) { return world.node_of[rank]; });
  bool ok = true;
  worker.clear();
  holders.for_each([&](bool has, int node, int) {
    const bool far = has && node != world.node;
    const Awaited sum =
        far ? word_of(world, Side::home, node, kUnknownPeer, channel, chunk_of(world, index))
            : mark(block, Role::node_sum, channel, block.local(),
                   block.position(index, world.rank));
    ok = ok && await_stamp(block, Step::home_sum, sum, has);
    count_lanes(world.counters->combine_rail, far && block.call.pitch);
    worker.append(has, returned(node).row, kUnitWeight);
  });
  if (!ok) return false;

  const Result result = result_of(block, worker, block.first_token(channel) + index);
  out = result.row;
  if (rarely(block.call.note_pitch))
    holders.collect(world, result.values,
                    [&](u32 node) { return at<float>(returned(node).note, 0); });
  return true;
}

// A worker of any of the three roles. They share this loop, and so one copy of the sum's code.
__device__ __forceinline__ bool sum(const Block& block, Duty duty) {
  const auto is_last = [](Role role) {
    return role == (Rail::kPresent ? Role::home_sum : Role::node_sum);
  };
  // Reading these again for each job keeps all that follows from them out of the sum's registers.
  Shift& shift = block.shared.shifts[own_warp()];
  if (lane_id() == 0) {
    const Channel channel = Route(block).channel(duty.channel());
    const int jobs = is_last(duty.role())            ? block.tokens_in(duty.channel())
                     : duty.role() == Role::rank_sum ? channel.entries
                                                     : channel.longest * stream_count(block.world);
    shift = {duty.bits, jobs, channel.first_entry};
  }
  Worker worker(duty.worker());
  KnownMarks credits;
  while (true) {
    __syncwarp();
    duty = {shift.duty};
    const int job = draw(block, duty.team());
    if (job >= shift.jobs) break;
    char* out = nullptr;
    bool ok;
    if (duty.role() == Role::rank_sum)
      ok = rank_sum(block, worker, duty.channel(), shift, job, credits, out);
    else if (!Rail::kPresent || duty.role() == Role::node_sum)
      ok = node_sum(block, worker, duty.channel(), job, out);
    else
      ok = home_sum(block, worker, duty.channel(), job, out);
    if (!ok) return false;
    if (!out) continue;
    const Terms terms = duty.role() == Role::rank_sum ? Terms::expert_rows : Terms::partial_sums;
    sum_rows<List::nested>(worker, out, whole_row(block), terms, kAgain);
    if (Rail::kPresent && duty.role() == Role::node_sum) worker.settle();
  }
  worker.settle();
  return true;
}

}  // namespace hep
