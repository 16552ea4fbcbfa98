// The destination's half of routing: writes the handle, from which all rows are then moved.
#pragma once

#include "route/tally.cuh"

namespace hep {

// How many threads before this one say yes. `total` grows by all that do. The whole block calls it.
__device__ __forceinline__ int count_before(const Block& block, bool yes, int& total) {
  const u32 lanes = __ballot_sync(kAllLanes, yes);
  __syncthreads();
  if (lane_id() == 0) block.shared.subtotals[warp_id()] = __popc(lanes);
  __syncthreads();
  const u32 subtotal = lane_id() < kWarps ? block.shared.subtotals[lane_id()] : 0;
  const int before = total + __reduce_add_sync(kAllLanes, lane_id() < warp_id() ? subtotal : 0u);
  total += __reduce_add_sync(kAllLanes, subtotal);
  return before + __popc(lanes & lanes_below());
}

// A thread fills in the targets of an entry, and returns its plain row.
__device__ __forceinline__ int write_targets(const Block& block, const Tally& tally, int source,
                                             const u16* seats, const u32* ordinals, u64 mine,
                                             int* targets) {
  const bool plain = block.call.layout == kPlain;
  const int plain_row = plain ? tally.row(source, tally.experts, ordinals[__ffsll(mine) - 1]) : 0;
  ROLLED for (int slot = 0; slot < block.world.top_k; ++slot) {
    if (!(mine >> slot & 1)) targets[slot] = kElsewhere;
  }
  ROLLED for (; mine; mine &= mine - 1) {
    const int slot = __ffsll(mine) - 1, expert = seats[slot] - tally.first_seat;
    if (plain)
      targets[slot] = plain_row == kDropped ? kDropped : expert;
    else
      targets[slot] = tally.row(source, expert, ordinals[slot]);
  }
  return plain_row;
}

// Lists the tokens that come to this rank in this channel. Returns how many there are.
__device__ __forceinline__ int list_entries(const Block& block, const Tally& tally, u32 longest) {
  const World& world = block.world;
  const Route route(block);
  int entries = 0;
  ROLLED for (u32 base = 0; base < longest * world.ranks; base += kThreads) {
    const int index = (base + threadIdx.x) / world.ranks,
              source = (base + threadIdx.x) % world.ranks;
    const Source from = world.sources[source];
    const Greeting greeting = greeting_of(block, from, blockIdx.x);
    const Heading heading = greeting.heading();
    // Seats past the source's tokens are stale. Loading them anyway saves a trip.
    const u16* seats = greeting.seats(min(index, static_cast<int>(longest) - 1));
    u64 mine = slots_within(world, seats, tally.first_seat, tally.first_seat + tally.experts);
    if (index >= heading.tokens) mine = 0;

    const int number = *tally.entries_before + count_before(block, mine != 0, entries);
    if (!mine) continue;
    const int plain_row = write_targets(block, tally, source, seats, greeting.ordinals(index), mine,
                                        route.targets(number));
    *route.entry(number) = {block.position(index, source), heading.first_token + index,
                            static_cast<u16>(from.via), static_cast<u16>(from.mailbox), plain_row};
  }
  return entries;
}

// Records where the tokens of each stream went, so that this rank can gather their sums.
__device__ __forceinline__ void list_owners(const Block& block, int longest, bool skipped) {
  const World& world = block.world;
  const int stride = slot_stride(world);
  ROLLED for (int number = 0; number < stream_count(world); ++number) {
    const int stream = stream_at(world, number);
    const int mailbox = stream == world.own_stream ? world.own_mailbox : stream;
    const Greeting greeting = greeting_of(block, {block.local(), mailbox}, blockIdx.x);
    const int known = skipped ? 0 : stride * greeting.heading().tokens;
    u16* owners = Route(block).owners(stream, blockIdx.x, 0);
    ROLLED for (int place = threadIdx.x; place < longest * stride; place += kThreads) {
      const u32 seat = place < known ? greeting.seats(0)[place] : kNobody;
      owners[place] = seat == kNobody ? kNobody : Placement(block).by_seat[seat] >> 16;
    }
  }
}

// Every block writes the same gaps, so that none waits for another.
__device__ __forceinline__ void list_gaps(const Block& block, const Tally& tally) {
  const bool plain = block.call.layout == kPlain;
  ROLLED for (int column = threadIdx.x; column < tally.columns; column += kThreads) {
    Gap gap{0, 0};
    if (column == tally.experts)
      gap = {static_cast<int>(plain ? tally.kept(column) : tally.start(column)), block.call.rows};
    else if (!plain)
      gap = {static_cast<int>(tally.start(column) + tally.kept(column)),
             static_cast<int>(tally.start(column + 1))};
    Route(block).gaps()[column] = gap;
  }
}

// The whole block calls it, once it has counted. A skipped call gets an empty routing.
__device__ __forceinline__ void build_route(const Block& block, const Tally& tally, bool skipped,
                                            bool has_owners) {
  const int longest = skipped ? block.tokens_in(blockIdx.x) : block.shared.longest;
  // The last block has the fewest tokens.
  if (blockIdx.x == gridDim.x - 1) summarise(block, tally);
  list_gaps(block, tally);
  if (skipped || !has_owners) list_owners(block, longest, skipped);
  const int entries = skipped ? 0 : list_entries(block, tally, longest);
  if (threadIdx.x == 0)
    Route(block).channel(blockIdx.x) = {static_cast<int>(*tally.entries_before), entries, longest,
                                        tally.overflows() && !block.call.drop,
                                        generation(block.world)};
}

// The destination's half of routing, as far as this launch takes it. The whole block calls it.
// `has_owners` says that `announce` has written all the owners that the route needs.
__device__ __forceinline__ void receive_routing(const Block& block, bool skipped,
                                                bool has_owners = false) {
  const Tally tally(block);
  tally.count(skipped);
  if (block.call.phases & kCount && blockIdx.x == 0) report_counts(block, tally, skipped);
  if (block.call.route) build_route(block, tally, skipped, has_owners);
  ptx::fence_async_shared();  // The scratch becomes slots again.
  __syncthreads();
}

}  // namespace hep
