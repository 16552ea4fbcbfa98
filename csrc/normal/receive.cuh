// Receiving: a destination reads a row once, and stores it straight to its places in the output.
#pragma once

#include "normal/entries.cuh"
#include "normal/output.cuh"
#include "normal/rdma.cuh"
#include "normal/stage.cuh"

namespace hep {

// A lane writes its slot's weight and id.
__device__ __forceinline__ void receive_weight(const Block& block, const Target& target, int slot,
                                               const u32* metadata) {
  const KernelArgs& args = block.args;
  if (target.weight < 0) return;
  if (args.weights_out)
    args.weights_out[target.weight] = target.number < 0 ? 0.0f : __uint_as_float(metadata[slot]);
  if (args.topk_ids) args.topk_ids[target.weight] = target.number;
}

// What a row and its metadata take of a worker's share.
__device__ __forceinline__ int received_stride(const KernelArgs& args, int bytes) {
  return round_up(max(bytes + args.metadata_pitch, 1), kLineBytes);
}

// Moves `span` of `count` entries, from each lane's `slot` to the output. They must fit the
// worker's share together, unless there is only one. Gives the jobs that had a row, as bits.
__device__ __forceinline__ u32 receive_entries(const Block& block, Worker& worker, int first_entry,
                                               int count, Slot slot, Span span) {
  const KernelArgs& args = block.args;
  if (args.rows == 0) return 0;
  const SlotLanes lanes(block.comm);
  const i64 row_bytes = wire_bytes(args, block.comm.hidden);
  const int end = wire_bytes(args, span.end);
  const int most = (worker.bytes - args.metadata_pitch) & -16;
  u32 moved = 0;
  ROLLED for (int offset = wire_bytes(args, span.begin);;) {
    // A slot's rows are padded, so that TMA can always take them.
    const int bytes = min(most, end - offset), padded = round_up(bytes, 16);
    const int stride = received_stride(args, padded);
    worker.reclaim();
    const int requested = worker.fetch_batch(count, stride, {slot.row + offset, slot.metadata},
                                             padded, offset ? 0 : args.metadata_pitch, kAgain);
    ROLLED for (int first_lane = 0; first_lane < count << lanes.shift; first_lane += kWarpSize) {
      const JobSlot own = lanes.at(first_lane, count);
      const Target target(block, first_entry, own);
      if (first_lane == 0) {
        worker.await(requested);
        worker.hand_to_tma();
      }
      const auto metadata_of = [&](int job) { return at<u32>(worker.at(job * stride), padded); };
      ROLLED for (u32 rows = __ballot_sync(kAllLanes, target.row >= 0); rows; rows &= rows - 1) {
        const int lane = __ffs(rows) - 1, job = (first_lane + lane) >> lanes.shift;
        const int row = __shfl_sync(kAllLanes, target.row, lane);
        if (bytes) worker.store(args.out + row * row_bytes + offset, job * stride, bytes, kOnce);
        if (offset == 0 && args.scale_words) receive_scales(block, row, metadata_of(job));
        moved |= 1u << job;
      }
      if (offset == 0) receive_weight(block, target, own.slot, metadata_of(own.job));
    }
    worker.commit();
    if ((offset += most) >= end) return moved;
  }
}

// Where an entry's row waits: in its source's send buffer if `staged`, else at its forwarder.
__device__ __forceinline__ Slot waiting_slot(const Block& block, int channel, const Entry& entry,
                                             bool staged) {
  const DevComm& comm = block.comm;
  char* region = block.shared.regions[entry.via];
  if (!staged)
    return ring_area(block, {comm.recv_buffer, comm.recv_metadata}, entry.segment)
        .slot(block.args, region,
              rail_slot(comm, entry.segment, channel, block.index_at(entry.position)));
  Slot slot = Area{comm.send_buffer, comm.send_metadata}.slot(block.args, region, entry.token);
  if (char* buffer = block.shared.zero_copy_buffers[entry.via])
    slot.row = buffer + static_cast<i64>(entry.token) * block.args.pitch;
  return slot;
}

// How the receiving warps deal out their shared memory. They cut it to whole rows, and if that
// leaves too little for some warps, those stay idle.
struct ReceiveShares {
  int batch = 1, bytes = kSlotBytes;

  __device__ ReceiveShares(const Block& block, int entries, int warps) {
    const int stride = received_stride(block.args, block.args.pitch);
    if (stride > kSlotBytes) return;
    // A share is on request for about half of the time, and is being stored for the rest.
    const int rows = min(warps * kSlotBytes, 2 * block.comm.read_ahead) / stride;
    batch = batch_size(ceil_div(rows, warps), entries, warps);
    bytes = batch * stride;
  }
};

// Pulls the channel's entries.
__device__ __forceinline__ bool receive(const Block& block, WarpRole warp, int warps) {
  const Route route(block);
  const Channel channel = route.channel(warp.channel());
  const ReceiveShares shares(block, channel.entries, warps);
  const int place = own_warp() - warp.group();
  if ((place + 1) * shares.bytes > warps * kSlotBytes) return true;
  Worker worker(warp.worker(), (warp.worker() - place) * kSlotBytes + place * shares.bytes,
                shares.bytes);

  CachedProgress staging, landing;
  Batches batches{warp.group(), channel.entries, shares.batch};
  u32 pulled = 0;
  int count = 1;
  for (; batches.refill(block); batches.job += count) {
    const int first_entry = channel.first_entry + batches.job;
    const Entry entry = *route.entry(first_entry + own_job(batches.count()));
    prefetch_entries(block, channel.first_entry, batches);
    advance(block, __shfl_sync(kAllLanes, entry.position, 0));
    const bool staged = !Transport::kPresent || block.in_node(block.source_at(entry.position));
    u32 ready = staging.await(block, Step::receive, Role::stage, warp.channel(), entry.via,
                              entry.position, staged, lane_id() == 0);
    if (Transport::kPresent && ready)
      ready &= landing.await(block, Step::receive, Role::rdma_receive, warp.channel(), entry.via,
                             entry.position, !staged, lane_id() == 0);
    if (!(count = leading_jobs(ready, batches.count()))) break;

    const u32 moved =
        receive_entries(block, worker, first_entry, count,
                        waiting_slot(block, warp.channel(), entry, staged), whole_row(block));
    pulled += __popc(moved & __ballot_sync(kAllLanes, entry.via != block.local()));
  }
  if (!count) void_ids(block);
  count_rows(block.comm.counters->dispatch_nvlink, block.args.pitch ? pulled : 0);
  return count;
}

}  // namespace hep
