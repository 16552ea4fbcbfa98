// Notifies: in every call, each channel of each rank tells all ranks which call it is in.
//
// A notify proves that its sender has finished its previous call, which frees every buffer of that
// call. When a dispatch brings new ids, the notify carries the routing too.
#pragma once

#include "common/copy.cuh"
#include "notify/headers.cuh"
#include "notify/push.cuh"

namespace hep {

// The word in `words` that holds the epoch once `sender`'s channel has notified.
__device__ __forceinline__ i64 flag_offset(const Block& block, i64 words, int sender, int channel) {
  return words + block.parity() + (static_cast<i64>(sender) * gridDim.x + channel) * 8;
}

// A flag for a rank of another node. It is set in every call, so the epoch's low half will do.
__device__ __forceinline__ Signal notify_signal(const Block& block, int sender, int channel) {
  return signal32(flag_offset(block, block.comm.notify_flags, sender, channel), block.epoch());
}

// Whether `rank` has set its flag to `epoch`.
__device__ __forceinline__ bool is_set(const Block& block, i64 offset, int rank, u64 epoch) {
  const u64 difference = load_signal(block, at<u64>(block.comm.region, offset), rank) ^ epoch;
  return (Transport::kPresent && !block.in_node(rank) ? difference << 32 : difference) == 0;
}

// What else ends the wait for a flag, besides the deadline: see stall.cuh.
enum class Until { deadline, stall, mismatch };

// A thread waits for a flag that `rank` sets in this call, or set `calls_ago`. False if it gave up.
__device__ __forceinline__ bool await_flag(const Block& block, i64 offset, int rank, Until until,
                                           bool timed, int calls_ago = 0) {
  if (is_masked(block.comm, rank)) return true;
  u64 began = timed ? ptx::now_ns() : 0;
  bool set = false;
  u32 polls = 0;
  block.wait.until(Step::notify, rank, [&] {
    set = is_set(block, offset, rank, block.epoch() - calls_ago);
    if (set || until == Until::deadline || !rarely(++polls % kPollsPerLook == 0)) return set;
    if (until == Until::mismatch) return rival_workspaces(block) != 0;
    if (began == 0) began = ptx::now_ns();
    return block.comm.workspaces > 1 && ptx::now_ns() - began > kPatienceNs;
  });
  if (timed && rank != block.comm.rank)
    atomicAdd(block.comm.waited_ns + rank, ptx::now_ns() - began);
  return set;
}

// The block waits until `await_each(until)` holds on every thread. False if a wait failed, or on
// all ranks alike if their calls went to different workspaces.
template <class AwaitEach>
__device__ __forceinline__ bool await_notifies(const Block& block, AwaitEach await_each) {
  ROLLED for (Until until = Until::stall;; until = Until::mismatch) {
    if (!rarely(!all_in_block(await_each(until)))) return true;
    if (!all_in_block(!ptx::load_relaxed(block.comm.first_failure))) return false;
    if (until == Until::mismatch) break;
    if (blockIdx.x == 0) announce_stall(block);
  }
  if (blockIdx.x == 0) abandon_call(block, rival_workspaces(block));
  __syncthreads();
  return false;
}

// The block waits for the flags of its node's ranks.
__device__ __forceinline__ bool await_node_flags(const Block& block) {
  const DevComm& comm = block.comm;
  const ChannelRange channels(block.args);
  return await_notifies(block, [&](Until until) {
    bool ok = true;
    ROLLED for (u32 flag = threadIdx.x; ok && flag < comm.node_size * channels.count;
                flag += kThreads) {
      const int local = flag / channels.count, channel = channels.first + flag % channels.count;
      ok = await_flag(block, flag_offset(block, comm.node_flags, local, channel),
                      comm.first_rank + local, until, /*timed=*/blockIdx.x == 0 && channel == 0);
    }
    return ok;
  });
}

// A thread sets a flag of a rank in this node, after all that the block has written.
__device__ __forceinline__ void set_flag(const Block& block, int local, i64 offset) {
  u64* word = link::signal(at<u64>(block.shared.regions[local], offset));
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
  if (own || (thread < block.comm.node_size && thread != block.local()))
    set_flag(block, own ? block.local() : thread, offset);
}

// A warp sends the channel's choices to a forwarder, with only the counts of that node's bins.
__device__ __forceinline__ bool post_choices(const Block& block, const Link& rail) {
  const DevComm& comm = block.comm;
  int begin = 0, end = lane_id() == 0 ? sizeof(Header) : 0;
  if (block.args.routes && lane_id() == 0) end += block.tokens_in(blockIdx.x) * record_bytes(comm);
  if (block.args.routes && lane_id() == 1) {
    const Placement placement(block);
    begin = comm.choices_counts + (placement.first_bin[rail.first_rank] * 4 & ~15);
    end = comm.choices_counts + round_up<int>(placement.first_bin[rail.end_rank] * 4, 16);
  }
  const u64 to = choices_offset(block, rail.remote_ring, blockIdx.x) + begin;
  const u64 from = choices_offset(block, comm.own_stream, blockIdx.x) + begin;
  return transport_of(block, blockIdx.x)
      .post(block.wait, rail.peer, {to, from, static_cast<u64>(end - begin)},
            notify_signal(block, rail.remote_ring, blockIdx.x));
}

// The whole block calls it, once it has written its own choices.
__device__ __forceinline__ bool exchange_choices(const Block& block) {
  const DevComm& comm = block.comm;
  __syncthreads();
  bool ok = true;
  ROLLED for (int number = own_warp(); ok && number < forwarder_link_count(comm);
              number += kWarps) {
    ok = post_choices(block, comm.forwarder_links[number]);
  }
  return await_notifies(block, [&](Until until) {
    bool arrived = ok;
    ROLLED for (int number = threadIdx.x; arrived && number < stream_count(comm) - 1;
                number += kThreads) {
      const Link rail = comm.source_links[number];
      arrived =
          await_flag(block, flag_offset(block, comm.notify_flags, rail.local_ring, blockIdx.x),
                     rail.peer, until, /*timed=*/blockIdx.x == 0);
    }
    return arrived;
  });
}

// Pushes the notifies of the sources that this rank forwards for to its node. Number 0 is its own.
// The whole block calls it.
__device__ __forceinline__ void forward_notifies(const Block& block) {
  const DevComm& comm = block.comm;
  const u32 streams = Transport::kPresent ? stream_count(comm) : 1;
  const auto link_to = [&](int number) {
    return Transport::kPresent && number ? comm.source_links[number - 1]
                                         : Link{comm.rank, 0, 0, comm.own_stream, 0, 0};
  };
  ROLLED for (u32 item = threadIdx.x; item < streams * comm.node_size; item += kThreads) {
    const Link rail = link_to(item % streams);
    push_header(block, comm.first_rank + item / streams, rail.peer,
                Transport::kPresent ? choices_of(block, rail.stream).header() : header_of(block));
  }
  ROLLED for (u32 number = 0; block.args.routes && number < streams; ++number) {
    const Link rail = link_to(number);
    const Choices choices = choices_of(block, rail.stream);
    const int tokens = number ? ptx::uniform(choices.header().tokens) : block.tokens_in(blockIdx.x);
    push_routing(block, rail.peer, choices, tokens, comm.first_rank,
                 comm.first_rank + comm.node_size);
  }
}

// In a normal call, choices cross each rail once, and forwarders notify their nodes. That is one
// trip over NVLink, after one over the rail.
__device__ __forceinline__ bool exchange_notifies(const Block& block) {
  if (threadIdx.x == 0) own_choices(block).header() = header_of(block);
  if (Transport::kPresent && !exchange_choices(block)) return false;
  forward_notifies(block);
  __syncthreads();
  tell_node(block, flag_offset(block, block.comm.node_flags, block.local(), blockIdx.x));
  return await_node_flags(block);
}

}  // namespace hep
