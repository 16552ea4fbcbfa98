// The low-latency protocol: rows are pushed straight to worst-case slots on the rank that wants
// them, and the greeting follows as their signal. So a call is one one-way trip, and its sending
// half never waits.
#pragma once

#include "roles/rails.cuh"

namespace hep {

// A token's slot in an area that has room for every token of every rank.
__device__ __forceinline__ i64 push_slot(const Block& block, int rank, int index) {
  return (static_cast<i64>(rank) * gridDim.x + blockIdx.x) * block.world.channel_tokens + index;
}

__device__ __forceinline__ Area push_inbox(const Block& block) {
  return {block.world.inbox + block.parity(), block.world.inbox_notes + block.parity()};
}

// Rows for other nodes wait here for the NIC.
__device__ __forceinline__ Area push_outbox(const Block& block) {
  return {block.world.outbox + block.parity(), block.world.outbox_notes + block.parity()};
}

// The ticket counters of a call's two halves.
enum Half { kSending, kReceiving };

struct Slot {
  char *row, *note;
};

// Where a row from `sender` lands on this rank.
__device__ __forceinline__ Slot landed_slot(const Block& block, int sender, int index) {
  const i64 slot = push_slot(block, sender, index);
  return {block.world.region + push_inbox(block).row(block.call, slot),
          block.world.region + push_inbox(block).note(block.call, slot)};
}

// Where to write a row for `rank`: in its inbox, or across nodes in part `shelf` of the outbox.
__device__ __forceinline__ Slot outgoing_slot(const Block& block, int rank, int shelf, int index) {
  const bool near = !Rail::kPresent || block.in_node(rank);
  char* region = near ? block.shared.regions[rank - block.world.first_rank] : block.world.region;
  const Area area = near ? push_inbox(block) : push_outbox(block);
  const i64 slot = push_slot(block, near ? block.world.rank : shelf, index);
  return {region + area.row(block.call, slot), region + area.note(block.call, slot)};
}

// A warp puts `count` rows of the outbox's `shelf`, from `index` on.
__device__ __forceinline__ bool put_shelved(const Block& block, int rank, int shelf, int index,
                                            int count) {
  return put_rows(block, rail_of(block, blockIdx.x), rank, push_inbox(block),
                  push_slot(block, block.world.rank, index), push_outbox(block),
                  push_slot(block, shelf, index), count);
}

// A warp copies the greeting to a rank of this node, and signals it.
__device__ __forceinline__ void push_greeting(const Block& block, int rank) {
  const World& world = block.world;
  const int local = rank - world.first_rank;
  const i64 greeting = greeting_offset(block, world.rank, blockIdx.x);
  if (rank != world.rank)
    for_each_part(block, rank, rank + 1, [&](int offset, int bytes) {
      copy_units<uint4, 2>(block.shared.regions[local] + greeting + offset,
                           world.region + greeting + offset, bytes);
      return true;
    });
  __syncwarp();
  if (lane_id() == 0)
    set_flag(block, local, flag_offset(block, world.greeted, world.rank, blockIdx.x));
}

// Ends the sending half, once the block's stores have settled. For each rank of another node, one
// warp calls `put_all(rank)` first. Each rank starts with its next neighbour.
template <class PutAll>
__device__ __forceinline__ void greet_everyone(const Block& block, PutAll put_all) {
  const World& world = block.world;
  write_heading(block);
  ROLLED for (int number = warp_id(); number < world.ranks; number += kWarps) {
    const int rank = (world.rank + 1 + number) % world.ranks;
    if (is_masked(world, rank)) continue;
    if (!Rail::kPresent || block.in_node(rank))
      push_greeting(block, rank);
    else if (!put_all(rank) || !post_greeting(block, rank, world.rank, rank, rank + 1))
      return;
  }
}

// Begins the receiving half. The whole block calls it.
__device__ __forceinline__ bool await_everyone(const Block& block) {
  const bool ok = await_flags(block, block.world.greeted, 0, block.world.ranks);
  ptx::fence_async_global();
  return ok;
}

// Spreads `jobs` rows over the block's workers, and calls `work(job, span)` for this warp's share.
// Many rows are drawn one by one. Few are cut into even shares.
template <class Work>
__device__ __forceinline__ void for_each_share(const Block& block, Half half, int jobs, Work work) {
  constexpr int kPartItems = kTileBytes / 2;
  const int items = whole_row(block).end, parts = max(1, ceil_div(items, kPartItems));
  const int share = jobs > 2 * kWorkers ? parts : max(1, ceil_div(jobs * parts, kWorkers));
  int part = share * warp_id(), end = part + share;
  while (part < jobs * parts) {
    const int job = part / parts, first = job * parts, stop = min(end, first + parts);
    work(job, Span{(part - first) * kPartItems, min(items, (stop - first) * kPartItems)});
    if ((part = stop) < end) continue;
    part = share * (kWorkers + draw(block, half));
    end = part + share;
  }
}

// Counts the rows that the lanes have from `sender`, by the link that they crossed.
__device__ __forceinline__ void count_arrivals(const Block& block, u64& nvlink, u64& rail, bool has,
                                               int sender) {
  const bool crossed = has && block.call.pitch && sender != block.world.rank;
  count_lanes(nvlink, crossed && block.in_node(sender));
  if constexpr (Rail::kPresent) count_lanes(rail, crossed && !block.in_node(sender));
}

}  // namespace hep
