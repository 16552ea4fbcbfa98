// Greetings: in every call, each channel of each rank tells all ranks which call it is in.
//
// All ranks read the same greetings, so all skip a call that one of them cannot make. A greeting
// also proves that its sender has finished its previous call, which frees every buffer of that
// call. When a dispatch brings new ids, the greeting carries the routing too.
#pragma once

#include HEP_TRANSPORT
#include "core/worker.cuh"
#include "route/route.cuh"

namespace hep {

struct alignas(16) Heading {
  u64 said;  // The call's signature, or why this rank cannot take part.
  int first_token, tokens;
  int lends;
  int bad_token;
  u64 detail;  // The bad id, or else the call's ticket.
};

struct Greeting {
  const World& world;
  char* bytes;

  __device__ Heading& heading() const { return *at<Heading>(bytes, 0); }
  __device__ u16* seats(int index) const {
    return at<u16>(bytes, sizeof(Heading)) + static_cast<i64>(index) * slot_stride(world);
  }
  // For each slot, how many earlier rows of this channel go to the same expert (plain: rank).
  __device__ u32* ordinals(int index) const {
    return at<u32>(bytes, world.greeting_ordinals) + static_cast<i64>(index) * world.top_k;
  }
  __device__ u32* counts() const { return at<u32>(bytes, world.greeting_counts); }  // By seat.
};

__device__ __forceinline__ i64 greeting_offset(const Block& block, int mailbox, int channel) {
  const i64 number = static_cast<i64>(mailbox) * gridDim.x + channel;
  return block.world.greetings + block.parity() + number * block.world.greeting_bytes;
}

__device__ __forceinline__ Greeting own_greeting(const Block& block, int channel) {
  return {block.world,
          block.world.region + greeting_offset(block, block.world.own_mailbox, channel)};
}

__device__ __forceinline__ Greeting greeting_of(const Block& block, Source source, int channel) {
  return {block.world,
          block.shared.regions[source.via] + greeting_offset(block, source.mailbox, channel)};
}

// The word in `words` that holds the epoch once `sender`'s channel has spoken.
__device__ __forceinline__ i64 flag_offset(const Block& block, i64 words, int sender, int channel) {
  return words + block.parity() + (static_cast<i64>(sender) * gridDim.x + channel) * 8;
}

// A new routing needs the counts of all channels. Other calls hear only their own.
struct Heard {
  u32 first, count;

  __device__ explicit Heard(const Call& call)
      : first(call.routes ? 0 : blockIdx.x), count(call.routes ? gridDim.x : 1) {}
};

__device__ __forceinline__ i64 load_id(const Call& call, i64 pair) {
  if (call.id_bytes == 8) return static_cast<const i64*>(call.ids)[pair];
  if (call.id_bytes == 4) return static_cast<const int*>(call.ids)[pair];
  return static_cast<const short*>(call.ids)[pair];
}

__device__ __forceinline__ Heading heading_of(const Block& block) {
  const Call& call = block.call;
  Heading heading{signature_of(block.world, call),
                  block.first_token(blockIdx.x),
                  block.tokens_in(blockIdx.x),
                  call.lends,
                  0,
                  call.ticket};
  if (const u32 pair = block.shared.first_bad_pair; rarely(pair != ~0u)) {
    heading.said = kBadId;
    heading.bad_token = pair / block.world.top_k;
    heading.detail = load_id(call, pair);
  } else if (!call.routes && call.route) {
    const Channel& channel = Route(block).channel(blockIdx.x);
    if (channel.overflowed) heading.said = kOverflowed;
    if (kMasking && channel.generation != generation(block.world)) heading.said = kStale;
  }
  return heading;
}

// The bytes of the greeting that ranks [first, end) need: its front, and some of its counts.
struct Parts {
  int front = sizeof(Heading), counts_at = 0, counts = 0;

  __device__ Parts(const Block& block, int first, int end) {
    if (!block.call.routes) return;
    const World& world = block.world;
    const Placement placement(block);
    const int from = placement.first_seat[first] * 4 & ~15;
    front = world.greeting_ordinals + round_up(block.tokens_in(blockIdx.x) * world.top_k * 4, 16);
    counts_at = world.greeting_counts + from;
    counts = round_up<int>(placement.first_seat[end] * 4, 16) - from;
  }
};

__device__ __forceinline__ Rail rail_of(const Block& block, int channel) {
  return {block.world.region, block.world.rail_state, channel};
}

// A warp sends the greeting to a mailbox on another node, for ranks [first, end). The flag follows
// whatever else the warp has put to that peer.
__device__ __forceinline__ bool post_greeting(const Block& block, int peer, int mailbox, int first,
                                              int end) {
  const Rail rail = rail_of(block, blockIdx.x);
  const i64 from = greeting_offset(block, block.world.own_mailbox, blockIdx.x);
  const i64 to = greeting_offset(block, mailbox, blockIdx.x);
  const auto put = [&](int offset, int bytes) {
    return rail.put(block.watch, peer, to + offset, from + offset, bytes);
  };
  const Parts parts(block, first, end);
  return put(0, parts.front) && (!parts.counts || put(parts.counts_at, parts.counts)) &&
         rail.signal(block.watch, peer,
                     flag_offset(block, block.world.greeted, mailbox, blockIdx.x), block.epoch());
}

// A thread waits for a flag that `rank` sets in this call, or set `calls_ago`.
__device__ __forceinline__ bool await_flag(const Block& block, i64 offset, int rank, bool timed,
                                           int calls_ago = 0) {
  if (is_masked(block.world, rank)) return true;
  const u64* word = at<u64>(block.world.region, offset);
  const u64 began = timed ? ptx::now_ns() : 0;
  const bool ok = block.watch.until(Step::greet, rank, [&] {
    return load_signal(block, word, rank) == block.epoch() - calls_ago;
  });
  if (timed && rank != block.world.rank)
    atomicAdd(block.world.waited_ns + rank, ptx::now_ns() - began);
  return ok;
}

// The block waits for the flags of its node's ranks.
__device__ __forceinline__ bool await_hellos(const Block& block) {
  const World& world = block.world;
  const Heard heard(block.call);
  bool ok = true;
  ROLLED for (u32 flag = threadIdx.x; ok && flag < world.node_size * heard.count;
              flag += kThreads) {
    const int local = flag / heard.count, channel = heard.first + flag % heard.count;
    ok = await_flag(block, flag_offset(block, world.hello, local, channel),
                    world.first_rank + local, blockIdx.x == 0 && channel == 0);
  }
  return all_in_block(ok);
}

// A thread sets a flag of a rank in this node, after all that the block has written.
__device__ __forceinline__ void set_flag(const Block& block, int local, i64 offset) {
  u64* word = at<u64>(block.shared.regions[local], offset);
  if (local == block.local())
    ptx::store_release<kBypass>(word, block.epoch());
  else
    ptx::store_release<kNvlink>(word, block.epoch());
}

// Sets a flag on every rank of the node. The whole block calls it. This rank's own is set by
// another warp than the rest, or one fence would wait for the other.
__device__ __forceinline__ void tell_node(const Block& block, i64 offset) {
  const int thread = threadIdx.x;
  const bool own = thread == kThreads - 1;
  if (own || (thread < block.world.node_size && thread != block.local()))
    set_flag(block, own ? block.local() : thread, offset);
}

// Tells the host who said what, unless it has yet to take an earlier fault.
__device__ __forceinline__ void report_skip(const Block& block) {
  const World& world = block.world;
  FaultRecord& record = world.report->fault;
  if (__syncthreads_or(ptx::load_relaxed(&record.fault) != 0)) return;
  const Heard heard(block.call);
  ROLLED for (int source = threadIdx.x; source < world.ranks; source += kThreads) {
    Heading heading{};
    ROLLED for (u32 channel = 0; channel < heard.count && heading.said != kBadId; ++channel) {
      heading = greeting_of(block, world.sources[source], heard.first + channel).heading();
    }
    world.said[source] = heading.said;
    if (source == world.rank)
      record = {0, 0, 0, static_cast<u64>(heading.bad_token), heading.detail};
  }
  __syncthreads();
  if (threadIdx.x == 0)
    ptx::store_release<Scope::sys>(&record.fault, static_cast<u64>(Fault::skipped));
}

// Reads each greeting once `await(source, channel)` has seen it arrive. False if a wait failed, or
// on all ranks alike if the call must be skipped.
template <class Await>
__device__ __forceinline__ bool all_agree(const Block& block, Await await) {
  const World& world = block.world;
  const Heard heard(block.call);
  bool agree = true, ok = true;
  ROLLED for (u32 item = threadIdx.x; item < world.ranks * heard.count; item += kThreads) {
    const u32 source = item / heard.count, channel = heard.first + item % heard.count;
    const Greeting greeting = greeting_of(block, world.sources[source], channel);
    if (!(ok = await(source, channel))) break;
    const Heading heading = greeting.heading();
    agree &= heading.said == signature_of(world, block.call) || is_masked(world, source);
    if (channel != blockIdx.x) continue;
    // A replayed graph may have used the lane between a started call's halves, unseen by the host.
    agree &= static_cast<int>(source) != world.rank || heading.detail == block.call.ticket;
    atomicMax(&block.shared.longest, static_cast<u32>(heading.tokens));
    if (const int local = source - world.first_rank; block.in_node(source))
      block.shared.lent[local] =
          heading.lends ? world.buffers[heading.lends * world.node_size + local] : nullptr;
  }
  if (!all_in_block(ok)) return false;
  const bool disagree = !all_in_block(agree);
  // A rank that refused has raised its own error already.
  if (block.call.signature == kRefused) return false;
  if (!rarely(disagree)) return true;
  if (blockIdx.x == 0) report_skip(block);
  return false;
}

__device__ __forceinline__ bool all_agree(const Block& block) {
  return all_agree(block, [](int, int) { return true; });
}

// A streamed call's greetings cross each rail once. Forwarders then tell their nodes, whose ranks
// read the greetings where they lie.
__device__ __forceinline__ bool exchange_greetings(const Block& block) {
  const World& world = block.world;
  if (threadIdx.x == 0) own_greeting(block, blockIdx.x).heading() = heading_of(block);
  __syncthreads();
  if constexpr (Rail::kPresent) {
    bool ok = true;
    ROLLED for (int number = own_warp(); ok && number < home_link_count(world); number += kWarps) {
      const Link link = world.home_links[number];
      ok = post_greeting(block, link.peer, link.far, link.first_rank, link.end_rank);
    }
    ROLLED for (int number = threadIdx.x; ok && number < stream_count(world) - 1;
                number += kThreads) {
      const Link link = world.forward_links[number];
      ok = await_flag(block, flag_offset(block, world.greeted, link.near, blockIdx.x), link.peer,
                      blockIdx.x == 0);
    }
    if (!all_in_block(ok)) return false;
  }
  tell_node(block, flag_offset(block, world.hello, block.local(), blockIdx.x));
  return await_hellos(block);
}

}  // namespace hep
