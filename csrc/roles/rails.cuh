// The rails, which work alike in both directions.
//
// A channel's tokens cross in chunks, into a ring of `rail_depth` chunks at the far end, each row
// to the place that its index gives. The receiver invites a chunk once its place is free, and the
// sender signals it once it has landed. Both ends know the routing, so empty chunks cost nothing.
#pragma once

#include "core/cast.cuh"
#include "core/crew.cuh"
#include "route/greeting.cuh"

namespace hep {

// Dispatch goes from home to forwarder, and combine back.
enum class Side { home, forwarder };

// A chunk's tokens are a power of two.
__device__ __forceinline__ int chunk_of(const World& world, int index) {
  return index >> (__ffs(world.chunk_tokens) - 1);
}

__device__ __forceinline__ i64 rail_slot(const World& world, int ring, int channel, int index) {
  const u32 rows = world.chunk_tokens * world.rail_depth;
  return (static_cast<i64>(ring) * gridDim.x + channel) * rows + index % rows;
}

// `area`, for one writer's slots, which begin at `first`. Where ranks can be masked, they begin at
// the same byte at any pitch, so that a rank which wakes up late in another call spoils only its
// own.
__device__ __forceinline__ Area anchored(const Block& block, Area area, i64 first) {
  if constexpr (!kMasking) return area;
  const World& world = block.world;
  const int widest_row = round_up(world.hidden * kItemBytes, 16);
  const int widest_note = round_up(4 * (world.top_k + ceil_div(world.hidden, kScaleGroup)), 16);
  return {area.rows + first * (widest_row - block.call.pitch),
          area.notes + first * (widest_note - block.call.note_pitch)};
}

__device__ __forceinline__ Area ring_area(const Block& block, Area area, int ring) {
  return anchored(block, area, rail_slot(block.world, ring, 0, 0));
}

// The word in which the other end tells this `side` about a chunk: invited, or landed.
__device__ __forceinline__ i64 chunk_flag(const World& world, Side side, int ring, int channel,
                                          u32 chunk) {
  const i64 rail = (static_cast<i64>(side) * world.rings + ring) * gridDim.x + channel;
  return world.flags + (rail * world.rail_depth + chunk % world.rail_depth) * 8;
}

// That the other end has told of a chunk.
__device__ __forceinline__ Awaited word_of(const World& world, Side side, int ring, int peer,
                                           int channel, u32 chunk) {
  return {chunk_flag(world, side, ring, channel, chunk), chunk, peer};
}

// The greeting has invited a ring's first chunks.
__device__ __forceinline__ bool needs_invitation(const World& world, int chunk) {
  return chunk >= world.rail_depth;
}

// Calls `put(first, count)` for each run of set bits.
template <class Put>
__device__ __forceinline__ bool for_each_run(u32 bits, Put put) {
  while (bits) {
    const int first = __ffs(bits) - 1;
    const u32 rest = bits & (bits + (1u << first));
    if (!put(first, __popc(bits ^ rest))) return false;
    bits = rest;
  }
  return true;
}

// Puts `count` rows and their notes.
__device__ __forceinline__ bool put_rows(const Block& block, const Rail& rail, int peer, Area to,
                                         i64 to_slot, Area from, i64 from_slot, i64 count) {
  const Call& call = block.call;
  return (!call.pitch || rail.put(block.watch, peer, to.row(call, to_slot),
                                  from.row(call, from_slot), count * call.pitch)) &&
         (!call.note_pitch || rail.put(block.watch, peer, to.note(call, to_slot),
                                       from.note(call, from_slot), count * call.note_pitch));
}

// One side of a channel's rails.
struct Rails {
  const Block& block;
  Side side;
  int channel, longest;

  __device__ Rails(const Block& block, Side side, int channel)
      : block(block),
        side(side),
        channel(channel),
        longest(Route(block).channel(channel).longest) {}

  __device__ int chunks() const { return ceil_div(longest, block.world.chunk_tokens); }

  __device__ u32 last_position(int chunk) const {
    return block.position(min(longest, (chunk + 1) * block.world.chunk_tokens)) - 1;
  }

  __device__ int link_count() const {
    return side == Side::home ? home_link_count(block.world) : stream_count(block.world) - 1;
  }

  // The plan starts each rank's links at a different node, so no NIC is everyone's first target.
  __device__ const Link* links() const {
    return side == Side::home ? block.world.home_links : block.world.forward_links;
  }

  // Which of a chunk's tokens cross a link, as bits.
  __device__ u32 crossing(const Link& link, int chunk) const {
    const int first = chunk * block.world.chunk_tokens;
    u32 tokens = 0;
    ROLLED for (int token = 0; token < min(block.world.chunk_tokens, longest - first); ++token) {
      const u16* owners = Route(block).owners(link.stream, channel, first + token);
      tokens |= u32{slots_within(block.world, owners, link.first_rank, link.end_rank) != 0}
                << token;
    }
    return tokens;
  }

  // The warp calls `visit(link, tokens)` for each link that carries some of the chunk.
  template <class Visit>
  __device__ __forceinline__ bool for_each_link(int chunk, Visit visit) const {
    ROLLED for (int base = 0; base < link_count(); base += kWarpSize) {
      const u32 tokens =
          base + lane_id() < link_count() ? crossing(links()[base + lane_id()], chunk) : 0;
      ROLLED for (u32 busy = __ballot_sync(kAllLanes, tokens != 0); busy; busy &= busy - 1) {
        const int lane = __ffs(busy) - 1;
        if (!visit(links()[base + lane], __shfl_sync(kAllLanes, tokens, lane))) return false;
      }
    }
    return true;
  }

  __device__ bool signal(const Link& link, int chunk) const {
    const Side other = side == Side::home ? Side::forwarder : Side::home;
    return rail_of(block, channel)
        .signal(block.watch, link.peer, chunk_flag(block.world, other, link.far, channel, chunk),
                stamp(block, chunk + 1));
  }
};

// Sends each chunk once this GPU's `producer` team has made it. `slot_of(link, index)` is a token's
// place in `from`.
template <class SlotOf>
__device__ __forceinline__ bool send(const Block& block, Duty duty, Side side, Role producer,
                                     Area to, Area from, SlotOf slot_of) {
  const Rails rails(block, side, duty.channel());
  const Rail rail = rail_of(block, duty.channel());
  for (int chunk; (chunk = draw(block, duty.team())) < rails.chunks();) {
    const int first = chunk * block.world.chunk_tokens;
    const bool sent = rails.for_each_link(chunk, [&](const Link& link, u32 tokens) {
      // One lane waits for the rows, and another for the invitation.
      const Awaited awaited =
          lane_id() == 0
              ? mark(block, producer, duty.channel(), block.local(), rails.last_position(chunk))
              : word_of(block.world, side, link.near, link.peer, duty.channel(), chunk);
      const bool ready = await_stamp(block, Step::rail, awaited,
                                     lane_id() <= needs_invitation(block.world, chunk));
      const auto put = [&](int token, int count) {
        return put_rows(block, rail, link.peer, ring_area(block, to, link.far),
                        rail_slot(block.world, link.far, duty.channel(), first + token),
                        side == Side::home ? from : ring_area(block, from, link.near),
                        slot_of(link, first + token), count);
      };
      return ready && for_each_run(tokens, put) && rails.signal(link, chunk);
    });
    if (!sent) return false;
  }
  return true;
}

// Invites each chunk once `await_readers(position)` says that the one in its place has been read.
template <class AwaitReaders>
__device__ __forceinline__ bool invite(const Block& block, Duty duty, Side side,
                                       AwaitReaders await_readers) {
  const Rails rails(block, side, duty.channel());
  ROLLED for (int chunk = block.world.rail_depth; chunk < rails.chunks(); ++chunk) {
    if (!await_readers(rails.last_position(chunk - block.world.rail_depth))) return false;
    if (!rails.for_each_link(chunk,
                             [&](const Link& link, u32) { return rails.signal(link, chunk); }))
      return false;
  }
  return true;
}

// Sees chunks land in this rank's inbox. Its mark lets the node's ranks pull them.
__device__ __forceinline__ bool relay(const Block& block, Duty duty) {
  const Rails rails(block, Side::forwarder, duty.channel());
  u32 landed = 0;
  ROLLED for (int chunk = 0; chunk < rails.chunks(); ++chunk) {
    const bool ok = rails.for_each_link(chunk, [&](const Link& link, u32 tokens) {
      landed += __popc(tokens);
      return await_stamp(
          block, Step::rail,
          word_of(block.world, Side::forwarder, link.near, link.peer, duty.channel(), chunk));
    });
    if (!ok) return false;
    reach(block, rails.last_position(chunk) + 1);
  }
  count_rows(block.world.counters->dispatch_rail, block.call.pitch ? landed : 0);
  return true;
}

}  // namespace hep
