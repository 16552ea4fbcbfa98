// Across nodes, one warp posts all that a peer gets, from every channel. So a peer costs one
// notify, one signal and usually one doorbell, however many channels there are.
#pragma once

#include "notify/exchange.cuh"

namespace hep {

// The grid's warps share out the ranks of other nodes, each rank starting with a different one. A
// warp calls `post(transport, rank)` once all channels of this rank have set their own `flags`.
template <class Post>
__device__ __forceinline__ bool for_each_remote_rank(const Block& block, i64 flags, Post post) {
  const DevComm& comm = block.comm;
  const int remote = comm.ranks - comm.node_size, first = own_warp() * gridDim.x + blockIdx.x;
  if (first >= remote) return true;
  ROLLED for (u32 base = 0; base < gridDim.x; base += kWarpSize) {
    const u32 channel = base + lane_id();
    const i64 flag = flag_offset(block, flags, comm.rank, channel);
    const auto ready = [&] {
      return channel >= gridDim.x || is_set(block, flag, comm.rank, block.epoch());
    };
    if (!block.wait.until<Callers::whole_warp>(Step::notify, comm.rank, ready)) return false;
  }
  __syncwarp();
  ROLLED for (int number = first; number < remote; number += kWarps * gridDim.x) {
    const int rank =
        (comm.first_rank + comm.node_size + (number + block.local()) % remote) % comm.ranks;
    if (!is_masked(comm, rank) && !post(transport_of(block, rank), rank)) return false;
  }
  return true;
}

// Rows that wait for the NIC: in the slots of `rank` in `area`, each after `head` bytes that go
// too.
struct Outgoing {
  i64 area;
  int rank, head;
};

// A warp sends `rank` the slots for which `goes(channel, index)`, this rank's notify, and its flag.
template <class Goes>
__device__ __forceinline__ bool post_slots(const Block& block, const Transport& transport, int rank,
                                           Outgoing from, Goes goes) {
  const DevComm& comm = block.comm;
  const KernelArgs& args = block.args;
  const u32 slots = gridDim.x * comm.channel_tokens;
  const u64 bytes = from.head + args.pitch + args.metadata_pitch;
  Put notify{static_cast<u64>(notify_offset(block, comm.rank)),
             static_cast<u64>(outgoing_notify(block, rank)), sizeof(Header) * gridDim.x};
  if (args.routes) {
    const u32* first_bin = Placement(block).first_bin + rank;
    notify.bytes =
        comm.notify_counts + round_up(4 * gridDim.x * (first_bin[1] - first_bin[0]), 16u);
  }

  // The lanes gather a batch of slots. One more, past the last, stands for the notify.
  u32 held = 0;
  int count = 0;
  ROLLED for (u32 base = 0;; base += kWarpSize) {
    const u32 slot = base + lane_id();
    const u32 due = __ballot_sync(
        kAllLanes, slot < slots
                       ? bytes && goes(slot / comm.channel_tokens, slot % comm.channel_tokens)
                       : slot == slots);
    if (const bool last = base > slots; last || count + __popc(due) > kWarpSize) {
      const i64 offset = held * static_cast<i64>(comm.slot_bytes) - from.head;
      const Put row{static_cast<u64>(token_slot(block, comm.token_slots, comm.rank, 0, 0) + offset),
                    static_cast<u64>(token_slot(block, from.area, from.rank, 0, 0) + offset),
                    bytes};
      const Put put = lane_id() >= count ? Put{} : held == slots ? notify : row;
      const Signal signal = last ? notify_signal(block, comm.rank, 0) : Signal{};
      if (!transport.post(block.wait, rank, put, signal)) return false;
      if (last) return true;
      count = 0;
    }
    if (lane_id() >= count) held = base + __fns(due, 0, lane_id() - count + 1);
    count += __popc(due);
  }
}

}  // namespace hep
