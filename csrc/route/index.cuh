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

// A token of this channel on some source, as a thread holds it. Items count them by position.
struct Offer {
  Entry entry{};
  const u16* seats = nullptr;
  const u32* ordinals = nullptr;
  u64 mine = 0;  // The slots that chose this rank.

  __device__ Offer(const Block& block, const Tally& tally, u32 item, u32 items) {
    if (item >= items) return;
    const int index = item / block.world.ranks, source = item % block.world.ranks;
    const Source from = block.world.sources[source];
    const Greeting greeting = greeting_of(block, from, blockIdx.x);
    const Heading heading = greeting.heading();
    entry = {block.position(index, source), heading.first_token + index, static_cast<u16>(from.via),
             static_cast<u16>(from.mailbox), 0};
    seats = greeting.seats(index);
    ordinals = greeting.ordinals(index);
    // Seats past the source's tokens are stale. Loading them anyway saves a trip.
    mine = slots_within(block.world, seats, tally.first_seat, tally.first_seat + tally.experts);
    if (index >= heading.tokens) mine = 0;
    if (mine) ptx::prefetch(ordinals);
  }
};

// A thread writes an offer as entry `number`, with its targets.
__device__ __forceinline__ void write_entry(const Block& block, const Tally& tally, Offer offer,
                                            int number) {
  const bool plain = block.call.layout == kPlain;
  const int source = block.source_at(offer.entry.position);
  int& plain_row = offer.entry.plain_row;
  if (plain) plain_row = tally.row(source, tally.experts, offer.ordinals[__ffsll(offer.mine) - 1]);
  *Route(block).entry(number) = offer.entry;

  int* targets = Route(block).targets(number);
  constexpr u32 kWord = static_cast<u32>(kElsewhere);
  ROLLED for (int slot = 0; slot < block.world.top_k; slot += 4) {
    *reinterpret_cast<uint4*>(targets + slot) = make_uint4(kWord, kWord, kWord, kWord);
  }
  ROLLED for (u64 mine = offer.mine; mine; mine &= mine - 1) {
    const int slot = __ffsll(mine) - 1, expert = offer.seats[slot] - tally.first_seat;
    if (plain)
      targets[slot] = plain_row == kDropped ? kDropped : expert;
    else
      targets[slot] = tally.row(source, expert, offer.ordinals[slot]);
  }
}

// Lists the tokens that come to this rank in this channel, given each thread's first `offer`.
// Returns how many there are.
__device__ __forceinline__ int list_entries(const Block& block, const Tally& tally, Offer offer,
                                            u32 items) {
  int entries = 0;
  ROLLED for (u32 next = kThreads;; next += kThreads) {
    const int number = *tally.entries_before + count_before(block, offer.mine != 0, entries);
    if (offer.mine) write_entry(block, tally, offer, number);
    if (next >= items) return entries;
    offer = Offer(block, tally, next + threadIdx.x, items);
  }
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

// Every block writes the same gaps, so that none waits for another. Its middle warps are idle.
__device__ __forceinline__ void list_gaps(const Block& block, const Tally& tally) {
  const bool plain = block.call.layout == kPlain;
  ROLLED for (int column = (threadIdx.x + kThreads / 2) % kThreads; column < tally.columns;
              column += kThreads) {
    Gap gap{0, 0};
    if (column == tally.experts)
      gap = {static_cast<int>(plain ? tally.kept(column) : tally.start(column)), block.call.rows};
    else if (!plain)
      gap = {static_cast<int>(tally.start(column) + tally.kept(column)),
             static_cast<int>(tally.start(column + 1))};
    Route(block).gaps()[column] = gap;
  }
}

// The destination's half of routing, as far as this launch takes it. The whole block calls it.
// `has_owners` says that `announce` has written all the owners that the route needs. A skipped call
// gets an empty routing.
__device__ __forceinline__ void receive_routing(const Block& block, bool skipped,
                                                bool has_owners = false) {
  const Call& call = block.call;
  const Tally tally(block);
  const int longest = skipped ? block.tokens_in(blockIdx.x) : block.shared.longest;
  const u32 items = skipped || !call.route ? 0 : longest * block.world.ranks;
  const Offer first(block, tally, threadIdx.x, items);  // While other warps count.
  tally.count(skipped);
  if (call.phases & kCount && blockIdx.x == 0) report_counts(block, tally, skipped);
  if (call.route) {
    // The last block has the fewest tokens.
    if (blockIdx.x == gridDim.x - 1) summarise(block, tally);
    list_gaps(block, tally);
    if (skipped || !has_owners) list_owners(block, longest, skipped);
    const int entries = list_entries(block, tally, first, items);
    if (threadIdx.x == kThreads - 1)
      Route(block).channel(blockIdx.x) = {static_cast<int>(*tally.entries_before), entries, longest,
                                          tally.overflows() && !call.drop, generation(block.world)};
  }
  ptx::fence_async_shared();  // The scratch becomes slots again.
  __syncthreads();
}

}  // namespace hep
