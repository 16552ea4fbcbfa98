// The destination's counts: how many rows each local expert gets, and where each source's begin.
#pragma once

#include "route/greeting.cuh"

namespace hep {

// Lives in scratch, and every block works it out for itself. A column is a local expert, except
// the last, which counts tokens.
struct Tally {
  const Block& block;
  int experts, columns;
  u32 first_seat;
  u32* before;          // [source][column]: rows that precede this channel's rows from that source.
  u32* sent;            // [source][column]
  u32* counts;          // [column]
  u32* starts;          // [column]: where each expert starts in the output, then the end.
  u32* entries_before;  // Tokens that came in earlier channels.

  __device__ explicit Tally(const Block& block)
      : block(block),
        experts(block.call.local_experts),
        columns(experts + 1),
        first_seat(Placement(block).first_seat[block.world.rank]),
        before(block.scratch()),
        sent(before + block.world.ranks * columns),
        counts(sent + block.world.ranks * columns),
        starts(counts + columns),
        entries_before(starts + columns) {}

  // The whole block calls it. A call that is skipped has no rows.
  __device__ void count(bool skipped) const {
    const World& world = block.world;
    ROLLED for (u32 cell = thread_from_end(); cell < static_cast<u32>(world.ranks * columns);
                cell += kThreads) {
      const u32* first = greeting_of(block, world.sources[cell / columns], 0).counts() +
                         first_seat + cell % columns;
      const u32 channels = skipped ? 0 : gridDim.x, pitch = world.greeting_bytes / 4;
      u32 total = 0, earlier = 0;
      ROLLED for (u32 base = 0; base < channels; base += kBatch) {
        u32 rows[kBatch];
#pragma unroll
        for (u32 step = 0; step < kBatch; ++step)
          rows[step] = base + step < channels ? first[(base + step) * pitch] : 0;
#pragma unroll
        for (u32 step = 0; step < kBatch; ++step) {
          total += rows[step];
          if (base + step < blockIdx.x) earlier += rows[step];
        }
      }
      sent[cell] = total;
      before[cell] = earlier;
    }
    __syncthreads();

    ROLLED for (int column = threadIdx.x; column < columns; column += kThreads) {
      u32 total = 0, earlier = 0;
      ROLLED for (int cell = column; cell < world.ranks * columns; cell += columns) {
        earlier += before[cell];
        before[cell] += total;
        total += sent[cell];
      }
      counts[column] = total;
      if (column == experts) *entries_before = earlier;
    }
    __syncthreads();

    if (own_warp() == 0) lay_out();
    __syncthreads();
  }

  // The rows that the routing asks for: in all, or if batched for the busiest expert.
  __device__ u32 demand() const {
    return block.call.layout == kPlain ? counts[experts] : starts[experts];
  }

  __device__ bool overflows() const { return demand() > static_cast<u32>(block.call.slab_rows); }

  // The output's row for number `ordinal` of those that `source`'s channel sends to `column`.
  __device__ int row(int source, int column, u32 ordinal) const {
    const u32 place = before[source * columns + column] + ordinal;
    return place < kept(column) ? static_cast<int>(start(column) + place) : kDropped;
  }

  __device__ u32 start(int column) const {
    if (block.call.layout == kPlain) return 0;
    if (block.call.layout == kBatched) return column * block.call.slab_rows;
    return min(starts[column], static_cast<u32>(block.call.rows));
  }

  // How many of a column's rows fit.
  __device__ u32 kept(int column) const {
    const u32 room = block.call.slab_rows - (block.call.layout == kGrouped ? start(column) : 0);
    return min(counts[column], room);
  }

 private:
  static constexpr u32 kBatch = 16;  // Channels whose counts a thread fetches in one trip.

  __device__ void lay_out() const {
    u32 end = 0, busiest = 0;
    ROLLED for (int base = 0; base < experts; base += kWarpSize) {
      const int expert = base + lane_id();
      const u32 size = expert < experts ? round_up<u32>(counts[expert], block.call.align) : 0;
      u32 through = size;
      ROLLED for (int step = 1; step < kWarpSize; step *= 2) {
        const u32 below = __shfl_up_sync(kAllLanes, through, step);
        if (lane_id() >= step) through += below;
      }
      if (expert < experts) starts[expert] = end + through - size;
      end += __shfl_sync(kAllLanes, through, kWarpSize - 1);
      busiest = max(busiest, __reduce_max_sync(kAllLanes, size));
    }
    if (lane_id() == 0) starts[experts] = block.call.layout == kBatched ? busiest : end;
  }
};

// Wakes a host that waits to size the output. One block calls it.
__device__ __forceinline__ void report_counts(const Block& block, const Tally& tally,
                                              bool skipped) {
  ROLLED for (int expert = threadIdx.x; expert < tally.experts; expert += kThreads) {
    block.world.host_counts[expert] = tally.counts[expert];
  }
  Report& report = *block.world.report;
  if (threadIdx.x == 0) {
    report.skipped = skipped;
    report.rows = tally.demand();
    report.entries = tally.counts[tally.experts];
  }
  __syncthreads();
  if (threadIdx.x == 0) ptx::store_release<Scope::sys>(&report.ticket, block.call.ticket);
}

// Replaces the experts' counts by those of the plain rows that fit. The whole block calls it.
__device__ __forceinline__ void recount_plain(const Block& block, const Tally& tally, u32* counts) {
  const World& world = block.world;
  ROLLED for (int expert = threadIdx.x; expert < tally.experts; expert += kThreads) {
    counts[expert] = 0;
  }
  __syncthreads();
  const u32 room = block.call.rows;
  u32 earlier = 0;
  ROLLED for (u32 number = 0; number < world.ranks * gridDim.x && earlier < room; ++number) {
    const Greeting greeting =
        greeting_of(block, world.sources[number / gridDim.x], number % gridDim.x);
    ROLLED for (int index = threadIdx.x; index < greeting.heading().tokens; index += kThreads) {
      const u16* seats = greeting.seats(index);
      u64 mine = slots_within(world, seats, tally.first_seat, tally.first_seat + tally.experts);
      if (!mine || earlier + greeting.ordinals(index)[__ffsll(mine) - 1] >= room) continue;
      ROLLED for (; mine; mine &= mine - 1) {
        atomicAdd(counts + seats[__ffsll(mine) - 1] - tally.first_seat, 1u);
      }
    }
    earlier += greeting.counts()[tally.first_seat + tally.experts];
  }
}

// Writes what the caller gets, and the statistics. One block calls it.
__device__ __forceinline__ void summarise(const Block& block, const Tally& tally) {
  const World& world = block.world;
  const Call& call = block.call;
  u32* counts = reinterpret_cast<u32*>(call.summary) + 1;
  u32* offsets = counts + tally.experts;
  const bool plain = call.layout == kPlain;
  ROLLED for (int column = thread_from_end(); column < tally.columns; column += kThreads) {
    const bool is_expert = column < tally.experts;
    offsets[column] = tally.start(column);
    if (const u32 lost = tally.counts[column] - tally.kept(column); lost && is_expert != plain)
      atomicAdd(&world.counters->dispatch_dropped, static_cast<u64>(lost));
    if (!is_expert) {
      call.summary[0] = tally.demand();
      continue;
    }
    counts[column] = plain ? tally.counts[column] : tally.kept(column);
    const u32 expert = Placement(block).by_seat[tally.first_seat + column] & 0xffff;
    atomicAdd(world.expert_rows + expert, static_cast<u64>(tally.counts[column]));
  }
  if (!rarely(tally.overflows())) return;

  __syncthreads();
  if (plain) recount_plain(block, tally, counts);
  FaultRecord& record = world.report->fault;
  if (threadIdx.x == 0 && !call.drop && ptx::load_relaxed(&record.fault) == 0) {
    record = {0, 0, 0, tally.demand(), static_cast<u64>(call.slab_rows)};
    ptx::store_release<Scope::sys>(&record.fault, static_cast<u64>(Fault::overflow));
  }
}

}  // namespace hep
