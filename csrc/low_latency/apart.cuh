// The sending half of a started combine does not wait for its sources' weights. It sends each
// expert's row apart, and the source makes the rank's sum, with the same bits.
#pragma once

#include "low_latency/slots.cuh"
#include "normal/operands.cuh"

namespace hep {

// Who writes such a row's slot changes from call to call, which masking does not allow.
__device__ __forceinline__ bool rows_go_apart(const Block& block) {
  const KernelArgs& args = block.args;
  return !kMasking && args.phases & kWeigh && args.phases != (kNotify | kMove | kWeigh) &&
         !args.metadata_pitch;
}

// The descriptor that comes with a slot's row.
__device__ __forceinline__ Partial& partial_of(char* row) { return at<Partial>(row, 0)[-1]; }

// On `source`, those rows lie by the slot that chose them: in the segments of its node's ranks, and
// then in some more after all ranks'.
__device__ __forceinline__ int segment_of_slot(const DevComm& comm, int source, int slot) {
  if (slot >= comm.smallest_node) return comm.ranks + slot - comm.smallest_node;
  return (Transport::kPresent ? comm.node_starts[source] : 0) + slot;
}

// The segment of this rank in which `rank` puts a token's first row, or else its sum. One of
// another node always has its own.
__device__ __forceinline__ int first_segment(const Block& block, int rank, int slot) {
  return rows_go_apart(block) && (!Transport::kPresent || block.in_node(rank))
             ? segment_of_slot(block.comm, block.comm.rank, slot)
             : rank;
}

// An entry's slots that chose this rank, but for the first, as bits.
__device__ __forceinline__ u64 further_slots(const Block& block, int number) {
  u64 slots = 0;
  ROLLED for (int slot = 0; slot < block.comm.top_k; ++slot) {
    slots |= u64{Route(block).targets(number)[slot] != kElsewhere} << slot;
  }
  return slots & (slots - 1);
}

// A warp sends one such row to a source on another node, through its `spare` slot.
__device__ __forceinline__ bool post_row(const Block& block, int number, int slot, i64 spare) {
  const DevComm& comm = block.comm;
  const KernelArgs& args = block.args;
  const Entry entry = *Route(block).entry(number);
  const int source = entry.segment, row = Route(block).targets(number)[slot];
  const int bytes = row == kDropped ? 0 : comm.hidden * kItemBytes;
  const char* given = args.x + row * args.x_stride;
  if (is_unaligned(given, bytes))
    copy_unaligned(comm.region + spare, given, bytes);
  else
    copy_units<uint4, 8>(comm.region + spare, given, bytes);
  if (lane_id() == 0)
    partial_of(comm.region + spare) = {bytes ? kSummed : kNowhere, static_cast<u32>(slot), 0};
  __syncwarp();
  const i64 to = token_slot(block, comm.token_slots, segment_of_slot(comm, source, slot),
                            blockIdx.x, block.index_at(entry.position));
  const Put put{to - sizeof(Partial), spare - sizeof(Partial),
                lane_id() == 0 ? sizeof(Partial) + round_up(bytes, 16) : 0};
  const Transport transport = transport_of(block, source);
  return transport.post(block.wait, source, put) && transport.flush(block.wait, source);
}

// The send buffer has one slot for a token of another node, which takes its first row. The warps
// send the further ones in turn, through the slots that this node's ranks leave idle. That waits
// for the NIC, but for no rank. The whole block calls it.
__device__ __forceinline__ bool post_further_rows(const Block& block, Channel channel) {
  const DevComm& comm = block.comm;
  const int warp = own_warp(), warps = min(kWorkers, comm.node_size * comm.channel_tokens);
  if (warp >= warps) return true;
  const i64 spare = token_slot(block, comm.send_buffer, comm.first_rank + warp % comm.node_size,
                               blockIdx.x, warp / comm.node_size);
  const int end = channel.first_entry + channel.entries;
  int turn = 0;
  ROLLED for (int base = channel.first_entry; base < end; base += kWarpSize) {
    const int number = base + lane_id();
    const bool remote = number < end && !block.in_node(Route(block).entry(number)->segment);
    const u64 own = remote ? further_slots(block, number) : 0;
    ROLLED for (u32 lanes = __ballot_sync(kAllLanes, own != 0); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      ROLLED for (u64 slots = __shfl_sync(kAllLanes, own, lane); slots; slots &= slots - 1) {
        if (turn++ % warps == warp && !post_row(block, base + lane, __ffsll(slots) - 1, spare))
          return false;
      }
    }
  }
  return true;
}

}  // namespace hep
