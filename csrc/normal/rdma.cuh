// The RDMA roles of a normal call: send, credit and RDMA receive. Dispatch and combine share them.
//
// A channel's tokens cross in chunks, into a ring of `rail_depth` chunks at the far end, each row
// to the place that its index gives. The receiver gives a chunk's credit once its place is free,
// and the sender signals it once it has landed. Both ends know the routing, so empty chunks cost
// nothing.
#pragma once

#include "common/progress.cuh"
#include "common/quantize.cuh"
#include "notify/exchange.cuh"

namespace hep {

// Dispatch goes from source to forwarder, and combine back.
enum class Side { source, forwarder };

// A chunk's tokens are a power of two.
__device__ __forceinline__ int chunk_of(const DevComm& comm, int index) {
  return index >> (__ffs(comm.chunk_tokens) - 1);
}

__device__ __forceinline__ i64 rail_slot(const DevComm& comm, int ring, int channel, int index) {
  const u32 rows = comm.chunk_tokens * comm.rail_depth;
  return (static_cast<i64>(ring) * gridDim.x + channel) * rows + index % rows;
}

// `area`, for one writer's slots, which begin at `first`. Where ranks can be masked, they begin at
// the same byte at any pitch, so that a rank which wakes up late in another call spoils only its
// own.
__device__ __forceinline__ Area anchored(const Block& block, Area area, i64 first) {
  if constexpr (!kMasking) return area;
  const DevComm& comm = block.comm;
  const int widest_row = round_up(comm.hidden * kItemBytes, 16);
  const int widest_metadata = round_up(4 * comm.top_k + ceil_div(comm.hidden, kNvfp4Block), 16);
  return {area.first_row + first * (widest_row - block.args.pitch),
          area.first_metadata + first * (widest_metadata - block.args.metadata_pitch)};
}

__device__ __forceinline__ Area ring_area(const Block& block, Area area, int ring) {
  return anchored(block, area, rail_slot(block.comm, ring, 0, 0));
}

// The word in which the other end tells this `side` about a chunk: its credit, or its signal.
__device__ __forceinline__ i64 chunk_flag(const DevComm& comm, Side side, int ring, int channel,
                                          u32 chunk) {
  const i64 rail = (static_cast<i64>(side) * comm.rings + ring) * gridDim.x + channel;
  return comm.flags + (rail * comm.rail_depth + chunk % comm.rail_depth) * 8;
}

// What `side` waits for: a chunk's credit if it sends, and its signal if it receives.
__device__ __forceinline__ Awaited word_of(const DevComm& comm, Side side, int ring, int peer,
                                           int channel, u32 chunk) {
  return {chunk_flag(comm, side, ring, channel, chunk), chunk, peer};
}

// The notify stands for the credits of a ring's first chunks.
__device__ __forceinline__ bool needs_credit(const DevComm& comm, int chunk) {
  return chunk >= comm.rail_depth;
}

// Tokens that follow each other, and so cross in one put.
struct Run {
  int first, count;
};

// Two runs of set bits never start side by side, so each pair of lanes has at most one to itself:
// that which starts at its two bits. `count` is 0 if none does.
__device__ __forceinline__ Run run_of_lane(u32 bits) {
  const int pair = lane_id() & ~1;
  const u32 starts = (bits & ~(bits << 1)) >> pair & 3;
  if (starts == 0) return {0, 0};
  const int first = pair + (starts >> 1);
  const u32 rest = bits >> first;
  return {first, __popc(rest & ~(rest + 1))};
}

// The even lane of a pair puts the run's rows, and the odd one their metadata.
__device__ __forceinline__ Put put_of_run(const KernelArgs& args, Run run, Area to, i64 to_slot,
                                          Area from, i64 from_slot) {
  const bool rows = lane_id() % 2 == 0;
  return {static_cast<u64>(rows ? to.row(args, to_slot) : to.metadata(args, to_slot)),
          static_cast<u64>(rows ? from.row(args, from_slot) : from.metadata(args, from_slot)),
          static_cast<u64>(run.count) * (rows ? args.pitch : args.metadata_pitch)};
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

  __device__ int chunks() const { return ceil_div(longest, block.comm.chunk_tokens); }

  __device__ u32 last_position(int chunk) const {
    return block.position(min(longest, (chunk + 1) * block.comm.chunk_tokens)) - 1;
  }

  __device__ int link_count() const {
    return side == Side::source ? forwarder_link_count(block.comm) : stream_count(block.comm) - 1;
  }

  // The plan starts each rank's links at a different node, so no NIC is everyone's first target.
  __device__ const Link* links() const {
    return side == Side::source ? block.comm.forwarder_links : block.comm.source_links;
  }

  // For the lane's link of those from `base` on, which of a chunk's tokens cross it, as bits. The
  // lanes look up a token each, since on a busy SM every load in turn takes microseconds.
  __device__ u32 crossing(int base, int chunk) const {
    const DevComm& comm = block.comm;
    const int shift = __ffs(comm.chunk_tokens) - 1, count = min(kWarpSize, link_count() - base);
    const int index = (chunk << shift) + (lane_id() & (comm.chunk_tokens - 1));
    u32 tokens = 0;
    ROLLED for (int first = 0; first < count; first += kWarpSize >> shift) {
      bool crosses = false;
      if (const int number = first + (lane_id() >> shift); number < count && index < longest) {
        const Link& link = links()[base + number];
        crosses = slots_within(comm, Route(block).owners(link.stream, channel, index),
                               link.first_rank, link.end_rank);
      }
      const u32 bits = __ballot_sync(kAllLanes, crosses);
      if (const u32 place = static_cast<u32>(lane_id() - first) << shift;
          lane_id() >= first && place < kWarpSize)
        tokens = bits >> place & kAllLanes >> (kWarpSize - comm.chunk_tokens);
    }
    return tokens;
  }

  // The warp calls `visit(link, tokens)` for each link that carries some of the chunk.
  template <class Visit>
  __device__ __forceinline__ bool for_each_link(int chunk, Visit visit) const {
    ROLLED for (int base = 0; base < link_count(); base += kWarpSize) {
      const u32 tokens = crossing(base, chunk);
      ROLLED for (u32 busy = __ballot_sync(kAllLanes, tokens != 0); busy; busy &= busy - 1) {
        const int lane = __ffs(busy) - 1;
        if (!visit(links()[base + lane], __shfl_sync(kAllLanes, tokens, lane))) return false;
      }
    }
    return true;
  }

  // The word in which the link's other end hears of a chunk from this one.
  __device__ i64 remote_flag(const Link& link, int chunk) const {
    const Side other = side == Side::source ? Side::forwarder : Side::source;
    return chunk_flag(block.comm, other, link.remote_ring, channel, chunk);
  }

  // Each lane gives the chunk's credit on a link that will carry some of it.
  __device__ bool credit(int chunk) const {
    ROLLED for (int base = 0; base < link_count(); base += kWarpSize) {
      const Link& link = links()[min(base + lane_id(), link_count() - 1)];
      const bool due = crossing(base, chunk);
      if (!transport_of(block, channel)
               .credit(block.wait, due ? link.peer : kNoPeer, remote_flag(link, chunk),
                       tagged(block, chunk + 1)))
        return false;
    }
    return true;
  }
};

// Sends each chunk, in one batch for each link, once this GPU's `producer` group has made it.
// `slot_of(link, index)` is a token's place in `from`.
template <class SlotOf>
__device__ __forceinline__ bool send(const Block& block, WarpRole warp, Side side, Role producer,
                                     Area to, Area from, SlotOf slot_of) {
  const Rails rails(block, side, warp.channel());
  const Transport transport = transport_of(block, warp.channel());
  for (int chunk; (chunk = next_job(block, warp.group())) < rails.chunks();) {
    const int first = chunk * block.comm.chunk_tokens;
    const bool sent = rails.for_each_link(chunk, [&](const Link& link, u32 tokens) {
      // One lane waits for the rows, and another for the credit.
      const Awaited awaited =
          lane_id() == 0
              ? progress_of(block, producer, warp.channel(), block.local(),
                            rails.last_position(chunk))
              : word_of(block.comm, side, link.local_ring, link.peer, warp.channel(), chunk);
      const bool ready =
          await_tagged(block, Step::rail, awaited, lane_id() <= needs_credit(block.comm, chunk));
      const Run run = run_of_lane(tokens);
      const Put put =
          put_of_run(block.args, run, ring_area(block, to, link.remote_ring),
                     rail_slot(block.comm, link.remote_ring, warp.channel(), first + run.first),
                     side == Side::source ? from : ring_area(block, from, link.local_ring),
                     slot_of(link, first + run.first));
      const Signal landed = signal64(rails.remote_flag(link, chunk), tagged(block, chunk + 1));
      return ready && transport.post(block.wait, link.peer, put, landed);
    });
    if (!sent) return false;
  }
  return true;
}

// Gives each chunk's credit once `await_readers(position)` says that the one in its place has been
// read.
template <class AwaitReaders>
__device__ __forceinline__ bool send_credits(const Block& block, WarpRole warp, Side side,
                                             AwaitReaders await_readers) {
  const Rails rails(block, side, warp.channel());
  ROLLED for (int chunk = block.comm.rail_depth; chunk < rails.chunks(); ++chunk) {
    if (!await_readers(rails.last_position(chunk - block.comm.rail_depth))) return false;
    if (!rails.credit(chunk)) return false;
  }
  return true;
}

// Sees chunks land in this rank's receive buffer. Its progress counter lets the node's ranks pull
// them.
__device__ __forceinline__ bool rdma_receive(const Block& block, WarpRole warp) {
  const Rails rails(block, Side::forwarder, warp.channel());
  u32 landed = 0;
  ROLLED for (int chunk = 0; chunk < rails.chunks(); ++chunk) {
    const bool ok = rails.for_each_link(chunk, [&](const Link& link, u32 tokens) {
      landed += __popc(tokens);
      return await_tagged(
          block, Step::rail,
          word_of(block.comm, Side::forwarder, link.local_ring, link.peer, warp.channel(), chunk));
    });
    if (!ok) return false;
    advance(block, rails.last_position(chunk) + 1);
  }
  count_rows(block.comm.counters->dispatch_rail, block.args.pitch ? landed : 0);
  return true;
}

}  // namespace hep
