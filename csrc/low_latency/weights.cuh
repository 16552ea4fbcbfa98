// A low-latency combine that is given the sender's own weights first takes them to the experts'
// ranks, since those must sum a token's rows before a link. That is one more one-way trip. Single
// rows need not wait for it: their source weights them.
#pragma once

#include "common/reduce.cuh"
#include "low_latency/apart.cuh"

namespace hep {

// A weight travels in one word with a tag of its call, which is never zero. So within a node its
// reader waits for no fence, and needs no acquire.
__device__ __forceinline__ u32 weight_tag(const Block& block) { return block.epoch() << 1 | 1; }

// A NaN with no tag, which stands in for a weight that will never come.
constexpr u64 kNoWeight = 0x7fc00000;

__device__ __forceinline__ int weight_bytes(const DevComm& comm, int tokens) {
  return round_up(8 * tokens * comm.top_k, 16);
}

// Where every rank keeps the weights of a channel of `source`.
__device__ __forceinline__ i64 weights_offset(const Block& block, int source, int channel) {
  const i64 number = static_cast<i64>(source) * gridDim.x + channel;
  return block.comm.values + block.parity() +
         number * weight_bytes(block.comm, block.comm.channel_tokens);
}

// A token's weights, each in the low half of its word.
__device__ __forceinline__ const u64* weights_of(const Block& block, int source, int index) {
  return at<u64>(block.comm.region, weights_offset(block, source, blockIdx.x)) +
         index * block.comm.top_k;
}

// A warp sends a rank of another node all channels' weights, unless it has only single rows. It
// gets the flag in any case: with another handle than this rank's, it could wait for one.
__device__ __forceinline__ bool post_weights(const Block& block, const Transport& transport,
                                             int rank) {
  const DevComm& comm = block.comm;
  bool sums = false;
  ROLLED for (int token = lane_id(); token < block.args.tokens; token += kWarpSize) {
    const u16* owners =
        Route(block).owners(0, token / block.args.run_tokens, token % block.args.run_tokens);
    sums |= __popcll(slots_within(comm, owners, rank, rank + 1)) > 1;
  }
  const u64 offset = weights_offset(block, comm.rank, 0);
  const u64 bytes =
      __any_sync(kAllLanes, sums) ? gridDim.x * weight_bytes(comm, comm.channel_tokens) : 0;
  return transport.post(
      block.wait, rank, {offset, offset, lane_id() == 0 ? bytes : 0},
      signal64(flag_offset(block, comm.weight_flags, comm.rank, 0), block.epoch()));
}

// A warp sends this channel's weights to the ranks of its node, while the workers start on their
// rows.
__device__ __forceinline__ void push_weights(const Block& block) {
  const DevComm& comm = block.comm;
  const i64 offset = weights_offset(block, comm.rank, blockIdx.x);
  const float* given =
      block.args.weights + static_cast<i64>(block.first_token(blockIdx.x)) * comm.top_k;
  const int count = block.tokens_in(blockIdx.x) * comm.top_k;
  ROLLED for (int first = 2 * lane_id(); first < count; first += 2 * kWarpSize) {
    const u64 tag = u64{weight_tag(block)} << 32;
    const u64 words[] = {tag | __float_as_uint(given[first]),
                         tag | __float_as_uint(given[min(first + 1, count - 1)])};
    ROLLED for (int step = 1, local = block.local(); step <= comm.node_size; ++step) {
      if (++local == comm.node_size) local = 0;
      u64* to = at<u64>(block.shared.regions[local], offset) + first;
      // All stores are on their way together, so only the first counts as a trip.
      to = step == 1 && first < 2 * kWarpSize ? link::signal(to) : link::write(to, sizeof(words));
      ptx::store_relaxed(to, words[0]);
      ptx::store_relaxed(to + 1, words[1]);
    }
  }
  __syncwarp();
  ROLLED for (int local = lane_id(); local < comm.node_size; local += kWarpSize) {
    set_flag(block, local, flag_offset(block, comm.weight_flags, comm.rank, blockIdx.x));
  }
}

// Sends this rank's weights to every rank. The whole block calls it, and one warp `pushes`. Where
// rows go apart, other nodes need none of them, and get their further rows instead.
__device__ __forceinline__ bool send_weights(const Block& block, Channel channel, bool pushes) {
  if (pushes) push_weights(block);
  if constexpr (!Transport::kPresent) return true;
  if (rows_go_apart(block)) return all_in_block(post_further_rows(block, channel));
  const bool ok = for_each_remote_rank(
      block, block.comm.weight_flags,
      [&](const Transport& transport, int rank) { return post_weights(block, transport, rank); });
  return all_in_block(ok);
}

// Waits for a token's weights, and puts them in place of the slots that its list has for them. A
// source with another handle may send only its flag, one in another call only its notify, and one
// in another workspace only its stall. Those end the wait too: the call is then skipped, whatever
// its weights were.
__device__ __forceinline__ bool weigh_list(const Block& block, Operand* list, int count, int source,
                                           int index) {
  const DevComm& comm = block.comm;
  const auto has_sent = [&] {
    const i64 flag = flag_of(block, comm.weight_flags, source, blockIdx.x);
    return is_masked(comm, source) ||
           load_signal(block, at<u64>(comm.region, flag), source) == block.epoch() ||
           is_set(block, flag_of(block, comm.notify_flags, source, blockIdx.x), source,
                  block.epoch());
  };
  // Only its signal says that a NIC has written a word whole.
  const bool trusts_tags = !Transport::kPresent || block.in_node(source);
  bool ok = true;
  ROLLED for (int base = 0; ok && base < count; base += kWarpSize) {
    Operand& operand = list[min(base + lane_id(), count - 1)];
    const u64* word = weights_of(block, source, index) + operand.weight;
    u64 tagged = 0, began = 0;
    u32 polls = 0;
    bool sent = false;
    ok = block.wait.until<Callers::whole_warp>(Step::notify, source, [&] {
      if (trusts_tags || sent) tagged = ptx::load_relaxed(word);
      if (__all_sync(kAllLanes, sent || tagged >> 32 == weight_tag(block))) return true;
      sent = has_sent();
      if (!rarely(++polls % kPollsPerLook == 0)) return false;
      if (began == 0) began = ptx::now_ns();
      tagged = kNoWeight;
      return __all_sync(kAllLanes, ptx::now_ns() - began > kPatienceNs) &&
             has_stalled_elsewhere(block, source);
    });
    __syncwarp();
    operand.weight = tagged;
  }
  __syncwarp();
  return ok;
}

}  // namespace hep
