// A notify's header names its call. All ranks read the same headers, so all skip a call that one of
// them cannot make.
#pragma once

#include "notify/stall.cuh"

namespace hep {

// A new routing needs the counts of all channels. Other calls need only their own.
struct ChannelRange {
  u32 first, count;

  __device__ explicit ChannelRange(const KernelArgs& args)
      : first(args.routes ? 0 : blockIdx.x), count(args.routes ? gridDim.x : 1) {}
};

__device__ __forceinline__ i64 load_id(const KernelArgs& args, i64 pair) {
  if (args.id_bytes == 8) return static_cast<const i64*>(args.ids)[pair];
  if (args.id_bytes == 4) return static_cast<const int*>(args.ids)[pair];
  return static_cast<const short*>(args.ids)[pair];
}

__device__ __forceinline__ Header header_of(const Block& block) {
  const KernelArgs& args = block.args;
  Header header{signature_of(block.comm, args),
                block.first_token(blockIdx.x),
                block.tokens_in(blockIdx.x),
                args.zero_copy,
                0,
                args.call_id};
  if (const u32 pair = block.shared.first_bad_pair; rarely(pair != ~0u)) {
    header.signature = kBadId;
    header.bad_token = pair / block.comm.top_k;
    header.detail = load_id(args, pair);
  } else if (has_bad_global_scale(args)) {
    header.signature = kBadScale;
  } else if (!args.routes && args.route) {
    const Channel& channel = Route(block).channel(blockIdx.x);
    if (channel.overflowed) header.signature = kOverflowed;
    if (kMasking && channel.generation != generation(block.comm)) header.signature = kStale;
  }
  return header;
}

// Shares out the headers that this block needs. Each thread calls `visit(source, channel)` until
// one fails.
template <class Visit>
__device__ __forceinline__ bool for_each_header(const Block& block, Visit visit) {
  const ChannelRange channels(block.args);
  ROLLED for (u32 item = threadIdx.x; item < block.comm.ranks * channels.count; item += kThreads) {
    if (!visit(item / channels.count, channels.first + item % channels.count)) return false;
  }
  return true;
}

// Notes what the block needs from a header that has arrived. Returns whether it names this call.
__device__ __forceinline__ bool read_header(const Block& block, int source, u32 channel) {
  const DevComm& comm = block.comm;
  const Header header = notify_of(block, source).header(channel);
  const bool agrees = header.signature == signature_of(comm, block.args) || is_masked(comm, source);
  if (channel != blockIdx.x) return agrees;
  atomicMax(&block.shared.longest, static_cast<u32>(header.tokens));
  if (const int local = source - comm.first_rank; block.in_node(source))
    block.shared.zero_copy_buffers[local] =
        header.zero_copy
            ? link::on_rank(comm, local, comm.buffers[header.zero_copy * comm.node_size + local])
            : nullptr;
  // A replayed graph may have used the workspace between a started call's halves, unseen by the
  // host.
  return agrees && (source != comm.rank || header.detail == block.args.call_id);
}

// Whether every thread's headers `agree`. If not, all ranks alike skip the call.
__device__ __forceinline__ bool all_agree(const Block& block, bool agree) {
  const bool disagree = !all_in_block(agree);
  // A rank that refused has raised its own error already.
  if (block.args.signature == kRefused) return false;
  if (!rarely(disagree)) return true;
  if (blockIdx.x != 0) return false;
  report_skip(block, [&](int source) {
    const ChannelRange channels(block.args);
    Header header{};
    ROLLED for (u32 channel = 0; channel < channels.count && header.signature != kBadId;
                ++channel) {
      header = notify_of(block, source).header(channels.first + channel);
    }
    return header;
  });
  return false;
}

// For notifies that have arrived.
__device__ __forceinline__ bool all_agree(const Block& block) {
  bool agree = true;
  for_each_header(block, [&](int source, int channel) {
    agree &= read_header(block, source, channel);
    return true;
  });
  return all_agree(block, agree);
}

}  // namespace hep
