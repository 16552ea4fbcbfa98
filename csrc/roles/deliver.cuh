// Delivery: a destination reads a row once, and stores it straight to its places in the output.
#pragma once

#include "roles/rails.cuh"
#include "roles/stage.cuh"

namespace hep {

__device__ __forceinline__ int output_scale_words(const Call& call) {
  return call.fp8 & kPackScales ? ceil_div(call.scale_words, 4) : call.scale_words;
}

__device__ __forceinline__ u32& output_scale(const Call& call, u32 row, int word) {
  const u32 slab = row / call.slab_rows;
  return call.scales_out[slab * call.out_slab_stride +
                         (row - slab * call.slab_rows) * call.out_row_stride +
                         word * call.out_column_stride];
}

// Four float32 scales as their exponent bytes.
__device__ __forceinline__ u32 pack_exponents(const u32* scales, int count) {
  u32 packed = 0;
#pragma unroll
  for (int scale = 0; scale < 4; ++scale)
    if (scale < count) packed |= (scales[scale] >> 23 & 0xff) << 8 * scale;
  return packed;
}

// Writes an entry's weights, ids and scales. The worker's tags are its rows.
__device__ __forceinline__ void deliver_note(const Block& block, const Worker& worker,
                                             const HeldEntry& entry, const u32* note) {
  const Call& call = block.call;
  const bool plain = call.layout == kPlain;
  entry.for_each_slot(block.world, [&](int slot, int target) {
    if (slot >= block.world.top_k || (!plain && target < 0)) return;
    const i64 index = entry.weight_index(block, slot, target);
    if (call.weights_out) call.weights_out[index] = target < 0 ? 0.0f : __uint_as_float(note[slot]);
    if (call.topk_ids) call.topk_ids[index] = target;
  });

  const u32* scales = note + scales_in_note(block);
  ROLLED for (int word = lane_id(); word < output_scale_words(call); word += kWarpSize) {
    const u32 value = call.fp8 & kPackScales
                          ? pack_exponents(scales + 4 * word, call.scale_words - 4 * word)
                          : scales[word];
    ROLLED for (int target = 0; target < worker.count; ++target) {
      output_scale(call, worker.tag(target), word) = value;
    }
  }
}

// Returns whether any of the entry's rows fit in the output.
__device__ __forceinline__ bool deliver_entry(const Block& block, Worker& worker,
                                              const HeldEntry& entry, Slot slot, Span span) {
  const Call& call = block.call;
  const i64 row_bytes = block.world.hidden * call.item_bytes;
  worker.clear();
  entry.for_each_row(block, [&](bool has, int target, int) {
    worker.append(has, call.out + target * row_bytes, target);
  });
  if (worker.count == 0 || call.rows == 0) return false;
  worker.load(
      slot.row, span.begin * call.item_bytes, span.end * call.item_bytes, kAgain,
      [&](int offset, int bytes) { worker.scatter(offset, bytes, kOnce); },
      [&] {
        if (span.begin == 0) deliver_note(block, worker, entry, at<u32>(slot.note, 0));
      });
  return true;
}

template <class Unit>
__device__ __forceinline__ void fill_across_grid(Unit* units, i64 count, Unit value) {
  ROLLED for (i64 unit = blockIdx.x * kThreads + threadIdx.x; unit < count;
              unit += gridDim.x * kThreads) {
    units[unit] = value;
  }
}

// Zeroes the rows and scales between experts. The blocks share each gap.
__device__ __forceinline__ void zero_padding(const Block& block, Gap gap) {
  const Call& call = block.call;
  const i64 row_bytes = block.world.hidden * call.item_bytes, rows = gap.end - gap.begin;
  char* first = call.out + gap.begin * row_bytes;
  if (row_bytes % 16 == 0)
    fill_across_grid(reinterpret_cast<uint4*>(first), rows * row_bytes / 16,
                     make_uint4(0, 0, 0, 0));
  else
    fill_across_grid<char>(first, rows * row_bytes, 0);
  const u32 words = output_scale_words(call);
  ROLLED for (u32 cell = blockIdx.x * kThreads + threadIdx.x; cell < rows * words;
              cell += gridDim.x * kThreads) {
    output_scale(call, gap.begin + cell / words, cell % words) = 0;
  }
}

// Fills in what no token writes. The whole grid calls it.
__device__ __forceinline__ void fill_gaps(const Block& block) {
  const Call& call = block.call;
  const Gap* gaps = Route(block).gaps();
  const i64 width = call.layout == kPlain ? block.world.top_k : 1;
  ROLLED for (int base = 0; base <= call.local_experts; base += kWarpSize) {
    Gap held = base + lane_id() <= call.local_experts ? gaps[base + lane_id()] : Gap{0, 0};
    held.end = min(held.end, call.rows);  // The route may be older than the output.
    ROLLED for (u32 open = __ballot_sync(kAllLanes, held.begin < held.end); open;
                open &= open - 1) {
      const int lane = __ffs(open) - 1;
      const Gap gap{__shfl_sync(kAllLanes, held.begin, lane),
                    __shfl_sync(kAllLanes, held.end, lane)};
      const i64 first = gap.begin * width, count = (gap.end - gap.begin) * width;
      if (call.weights_out) fill_across_grid(call.weights_out + first, count, 0.0f);
      if (call.topk_ids) fill_across_grid<i64>(call.topk_ids + first, count, -1);
      if (call.out && call.layout == kGrouped && base + lane < call.local_experts)
        zero_padding(block, gap);
    }
  }
}

// After a failure, a warp leaves no id unwritten, since the caller's queued kernels index by them.
__device__ __forceinline__ void void_ids(const Block& block) {
  const i64 ids = block.call.topk_ids ? static_cast<i64>(block.call.rows) * block.world.top_k : 0;
  ROLLED for (i64 id = lane_id(); id < ids; id += kWarpSize) { block.call.topk_ids[id] = -1; }
}

// Pulls each entry from the outbox of its source, or from the inbox of its forwarder.
__device__ __forceinline__ bool deliver(const Block& block, Duty duty) {
  const World& world = block.world;
  const Call& call = block.call;
  const Route route(block);
  const Channel channel = route.channel(duty.channel());
  Worker worker(duty.worker());
  KnownMarks outboxes, inboxes;
  u32 pulled = 0;
  bool ok = true;
  for (int job; ok && (job = draw(block, duty.team())) < channel.entries;) {
    const HeldEntry entry(route, channel.first_entry + job);
    route.look_ahead(channel.first_entry, channel.entries, job);
    reach(block, entry.position);
    const bool staged = !Rail::kPresent || block.in_node(block.source_at(entry.position));
    ok = staged ? outboxes.await(block, Step::deliver, Role::stage, duty.channel(), entry.via,
                                 entry.position)
                : inboxes.await(block, Step::deliver, Role::relay, duty.channel(), entry.via,
                                entry.position);
    if (!ok) break;

    char* region = block.shared.regions[entry.via];
    Slot slot = Area{world.outbox, world.outbox_notes}.slot(call, region, entry.token);
    if (char* lent = block.shared.lent[entry.via])
      slot.row = lent + static_cast<i64>(entry.token) * call.pitch;
    if (!staged)
      slot = ring_area(block, {world.inbox, world.inbox_notes}, entry.mailbox)
                 .slot(call, region,
                       rail_slot(world, entry.mailbox, duty.channel(),
                                 block.index_at(entry.position)));
    const bool moved = deliver_entry(block, worker, entry, slot, whole_row(block));
    pulled += moved && call.pitch && entry.via != block.local();
  }
  if (!ok) void_ids(block);
  count_rows(world.counters->dispatch_nvlink, pulled);
  return ok;
}

}  // namespace hep
