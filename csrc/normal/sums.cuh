// Combine's three sums: over a rank's experts, over a node's ranks, and at the source over the
// nodes.
#pragma once

#include "normal/operands.cuh"
#include "normal/rdma.cuh"

namespace hep {

// A token's number among all that a forwarder has room for.
__device__ __forceinline__ i64 forwarded_number(const DevComm& comm, int stream, int channel,
                                                int index) {
  return (static_cast<i64>(stream) * gridDim.x + channel) * comm.channel_tokens + index;
}

// A token's descriptors go by slot, but where ranks can be masked by the rank that writes them, so
// that one which wakes up late spoils only its own.
__device__ __forceinline__ Partial& partial_in(const DevComm& comm, char* region, i64 token,
                                               int local, int slot) {
  return at<Partial>(
      region, comm.partials)[kMasking ? token * comm.node_size + local : token * comm.top_k + slot];
}

__device__ __forceinline__ float* values_in(const DevComm& comm, char* region, i64 token,
                                            int local) {
  return at<float>(region, comm.values) + (token * comm.node_size + local) * comm.top_k;
}

// Whether ranks store their sums on the forwarder. If not, it pulls them.
__device__ __forceinline__ bool pushes(const DevComm& comm) { return comm.push_window; }

// FP8 sums are cast before the last sum. If that is the node's, each rank's must pass the ring.
constexpr Role kLastSum = Transport::kPresent ? Role::source_sum : Role::node_sum;
constexpr Role kCastingSum = Transport::kPresent ? Role::node_sum : Role::rank_sum;
constexpr bool kRanksCast = kBlockScaled && kCastingSum == Role::rank_sum;

// The ring's rows are never narrower, so each place keeps its bytes from call to call.
__device__ __forceinline__ int ring_pitch(const DevComm& comm) {
  return round_up(comm.hidden * kItemBytes, 16);
}

// Whether the forwarder should sum its own rank's rows on its way, which spares the ring a sum.
// That costs it a trip, so the rows must be wide, and it must not get much of a busy rank's work.
__device__ __forceinline__ bool nests(const DevComm& comm, int rows) {
  constexpr int kNarrowBytes = 4096, kMostRows = 4;
  return ring_pitch(comm) > kNarrowBytes && rows <= kMostRows;
}

// Each role's function waits for the operands of its batch's first job, and for room. It lists
// those of as many jobs as are ready, sets each one's `sum`, and returns how many they are: none
// if a wait failed.

// Where a rank's sum of an entry goes, and the node sum that must have read that place first.
struct RingPlace {
  char* region;
  i64 row;
  bool wraps;
  int reader;
  u32 position;
};

// A ring on the reader has a line for each of `push_window` tokens of each source. A line's places
// go by rank, or where they are too few for that, by slot.
__device__ __forceinline__ RingPlace pushed_place(const Block& block, const Entry& entry,
                                                  int first_slot) {
  const DevComm& comm = block.comm;
  const u32 index = block.index_at(entry.position);
  u32 line = index % comm.push_window;
  if constexpr (Transport::kPresent) line = line * comm.rings + entry.segment;
  return {
      block.shared.regions[entry.via],
      line * comm.push_places + (comm.node_size <= comm.push_places ? block.local() : first_slot),
      index >= comm.push_window, entry.via, entry.position - block.position(comm.push_window)};
}

// A ring on this rank has a place for each of `nvlink_depth` entries. An entry waits for its place
// even if it leaves it empty, so the next need only wait for it.
__device__ __forceinline__ RingPlace pulled_place(const Block& block, int first_entry, u32 job) {
  const DevComm& comm = block.comm;
  const bool wraps = job >= comm.nvlink_depth;
  const Entry evicted = *Route(block).entry(first_entry + job - (wraps ? comm.nvlink_depth : 0));
  return {comm.region, job % comm.nvlink_depth, wraps, evicted.via, evicted.position};
}

// A rank's sum of an entry's rows goes into a ring, which is the forwarder's or its own.
__device__ __forceinline__ int rank_sums(const Block& block, const Worker& worker, int channel,
                                         int first_entry, const Batches& batches,
                                         CachedProgress& credits, Sum& sum) {
  const DevComm& comm = block.comm;
  const KernelArgs& args = block.args;
  const int job = batches.job + own_job(batches.count());
  const Entry entry = *Route(block).entry(first_entry + job);
  RingPlace place{};
  if (!pushes(comm)) place = pulled_place(block, first_entry, job);
  prefetch_entries(block, first_entry, batches);
  const ExpertRows rows =
      list_expert_rows(block, worker, first_entry + batches.job, batches.count());
  if (pushes(comm)) place = pushed_place(block, entry, rows.first_slot);
  advance(block, __shfl_sync(kAllLanes, entry.position, 0));
  const bool uses_ring = args.pitch && !(args.zero_copy && args.layout == kPlain);
  const int ready =
      leading_jobs(credits.await(block, Step::rank_sum, Role::node_sum, channel, place.reader,
                                 place.position, uses_ring && place.wraps, lane_id() == 0),
                   batches.count());

  const bool read_here = !kRanksCast && entry.via == block.local();
  const i64 offset = comm.ring + (channel * comm.nvlink_depth + place.row) * ring_pitch(comm);
  Partial partial = partial_for(block, operands_of(block, worker, job - batches.job), rows.count,
                                read_here, offset);
  if (partial.place == kSummed && read_here && nests(comm, rows.count))
    partial = {kEntry, kUnitWeight, first_entry + job};
  if (partial.place == kSummed) sum = {place.region + offset, rows.count};

  char* forwarder = block.shared.regions[entry.via];
  const i64 number = forwarded_number(comm, entry.segment, channel, block.index_at(entry.position));
  if (lane_id() < ready)
    *link::write(&partial_in(comm, forwarder, number, block.local(), rows.first_slot)) = partial;
  if (rarely(args.metadata_pitch))
    return_values(block, first_entry + batches.job, ready,
                  values_in(comm, forwarder, number, block.local()));
  return ready;
}

// The source of a stream. The links start after this rank's own stream, and wrap round.
__device__ __forceinline__ int source_of(const DevComm& comm, int stream) {
  if (stream == comm.own_stream) return comm.rank;
  if (kMasking) return stream;
  const int link = stream - comm.own_stream - 1;
  return comm.source_links[link < 0 ? link + comm.streams : link].peer;
}

// A token that this rank forwards. The jobs of a node's sums take the streams in turn.
struct Forwarded {
  int index, stream, source;

  __device__ Forwarded(const DevComm& comm, u32 job) {
    const u32 streams = Transport::kPresent ? stream_count(comm) : 1;
    index = job / streams;
    stream = stream_at(comm, job % streams);
    source = Transport::kPresent ? source_of(comm, stream) : comm.rank;
  }

  // Its node's sum goes into the ring that the rail sends from. This rank's own tokens take the
  // bypass, to the ring in which they would have landed.
  __device__ Slot slot(const Block& block, int channel) const {
    const DevComm& comm = block.comm;
    const bool own = stream == comm.own_stream;
    const int ring = own ? comm.node : stream;
    const Area area = own ? Area{comm.return_buffer, comm.return_metadata}
                          : Area{comm.recv_buffer, comm.recv_metadata};
    return ring_area(block, area, ring)
        .slot(block.args, comm.region, rail_slot(comm, ring, channel, index));
  }

  // That its slot is free, if it `needs_credit`.
  __device__ Awaited credit(const Block& block, int channel) const {
    const DevComm& comm = block.comm;
    if (stream != comm.own_stream)
      return word_of(comm, Side::forwarder, stream, source, channel, chunk_of(comm, index));
    const int evicted = index - comm.chunk_tokens * comm.rail_depth;
    return progress_of(block, Role::source_sum, channel, block.local(), block.position(evicted));
  }
};

// The row that a slot brings to a node's sum, going by the descriptor from rank `local`.
__device__ __forceinline__ Operand node_operand(const Block& block, Partial partial, int local,
                                                int slot, int first_slot) {
  if (partial.place == kEntry) {
    const int row = Route(block).targets(partial.offset)[slot];
    return row >= 0 ? expert_row(block.args, row) : Operand{};
  }
  if (partial.place == kNowhere || slot != first_slot) return {};
  const char* base = partial.place != kSummed ? expert_rows_of(block, local)
                     : pushes(block.comm)     ? block.comm.region
                                              : block.shared.regions[local];
  return {base + partial.offset, partial.weight};
}

// A node's sum for a token that this rank forwards. On one node that is the result.
__device__ __forceinline__ int node_sums(const Block& block, const Worker& worker, int channel,
                                         const Batches& batches, CachedProgress& summed, Sum& sum) {
  const DevComm& comm = block.comm;
  const int first_job = batches.job;
  // A batch takes one round of lanes or has one job, so a lane's slots are all of one token.
  const Forwarded token(comm, first_job + SlotLanes(comm).at(0, batches.count()).job);
  const u32 position = block.position(token.index, token.source);
  const i64 number = forwarded_number(comm, token.stream, channel, token.index);
  advance(block, __shfl_sync(kAllLanes, position, 0));

  const auto rank_of = [&](JobSlot own) -> u32 {
    const int rank = Route(block).owners(token.stream, channel, token.index)[own.slot];
    return block.in_node(rank) ? rank - comm.first_rank : kNobody;
  };
  const auto await = [&](JobSlot own, u32 local) {
    const bool has = local != kNobody, first = own.job == 0;
    u32 ready =
        summed.await(block, Step::node_sum, Role::rank_sum, channel, local, position, has, first);
    if (Transport::kPresent && ready)
      ready &= await_some(block, Step::node_sum, token.credit(block, channel),
                          has && needs_credit(comm, chunk_of(comm, token.index)), first);
    return ready;
  };
  const auto locate = [&](JobSlot own, u32 local, int first_slot) {
    Operand operand{};
    if (local != kNobody)
      operand = node_operand(block, partial_in(comm, comm.region, number, local, first_slot), local,
                             own.slot, first_slot);
    count_lanes(comm.counters->combine_nvlink, operand.row && local != block.local());
    return operand;
  };
  const PartialSums found =
      list_partial_sums(block, worker, batches.count(), rank_of, await, locate);

  float* values = nullptr;
  if constexpr (!Transport::kPresent) {
    sum = last_sum(block, worker, block.first_token(channel) + first_job, found, values);
  } else if (found.has_contributors) {
    const Slot slot = Forwarded(comm, first_job + own_job(found.ready)).slot(block, channel);
    sum = {slot.row, found.count};
    values = at<float>(slot.metadata, 0);
  }
  if (rarely(block.args.metadata_pitch))
    collect_values(block, found.ready, values, rank_of,
                   [&](int, u32 local) { return values_in(comm, comm.region, number, local); });
  return found.ready;
}

// The sum of the nodes' sums for one of this rank's tokens.
__device__ __forceinline__ int source_sums(const Block& block, const Worker& worker, int channel,
                                           const Batches& batches, Sum& sum) {
  const DevComm& comm = block.comm;
  const int first_index = batches.job;
  advance(block, block.position(first_index));

  const auto returned = [&](int job, int node) {
    return ring_area(block, {comm.return_buffer, comm.return_metadata}, node)
        .slot(block.args, comm.region, rail_slot(comm, node, channel, first_index + job));
  };
  const auto node_of = [&](JobSlot own) -> u32 {
    const u32 rank = Route(block).owners(comm.own_stream, channel, first_index + own.job)[own.slot];
    return rank == kNobody ? kNobody : comm.node_of[rank];
  };
  const auto await = [&](JobSlot own, u32 node) {
    const int index = first_index + own.job;
    const Awaited landed =
        node != comm.node
            ? word_of(comm, Side::source, node, kUnknownPeer, channel, chunk_of(comm, index))
            : progress_of(block, Role::node_sum, channel, block.local(),
                          block.position(index, comm.rank));
    return await_some(block, Step::source_sum, landed, node != kNobody, own.job == 0);
  };
  const auto locate = [&](JobSlot own, u32 node, int first_slot) {
    const bool has = node != kNobody && own.slot == first_slot && block.args.pitch;
    count_lanes(comm.counters->combine_rail, has && node != comm.node);
    return has ? Operand{returned(own.job, node).row, kUnitWeight} : Operand{};
  };
  const PartialSums found =
      list_partial_sums(block, worker, batches.count(), node_of, await, locate);

  float* values;
  sum = last_sum(block, worker, block.first_token(channel) + first_index, found, values);
  if (rarely(block.args.metadata_pitch))
    collect_values(block, found.ready, values, node_of,
                   [&](int job, u32 node) { return at<float>(returned(job, node).metadata, 0); });
  return found.ready;
}

// A worker of any of the three roles. They share this loop, and so one copy of the sum's code.
__device__ __forceinline__ bool sum(const Block& block, WarpRole warp_map, WarpRole warp) {
  const Role role = warp.role();
  const Channel channel = Route(block).channel(warp.channel());
  const int jobs = role == kLastSum         ? block.tokens_in(warp.channel())
                   : role == Role::rank_sum ? channel.entries
                                            : channel.longest * stream_count(block.comm);
  const DevComm& comm = block.comm;
  const int most = min(role == Role::rank_sum ? comm.rank_batch : comm.sum_batch, most_sums(comm));
  const int warps = group_size(warp_map, warp), size = batch_size(most, jobs, warps);
  Batches batches{warp.group(), jobs, size, /*singles=*/2 * warps * size};
  const Worker worker(warp.worker());
  CachedProgress progress;
  while (batches.refill(block)) {
    Sum sum;
    int count;
    if (role == Role::rank_sum)
      count = rank_sums(block, worker, warp.channel(), channel.first_entry, batches, progress, sum);
    else if (!Transport::kPresent || role == Role::node_sum)
      count = node_sums(block, worker, warp.channel(), batches, progress, sum);
    else
      count = source_sums(block, worker, warp.channel(), batches, sum);
    if (!count) return false;
    batches.job += count;
    reduce(block, worker, sum, count, whole_row(block),
           role == Role::rank_sum ? Operands::expert_rows : Operands::partial_sums,
           role == kLastSum      ? Cast::operands
           : role == kCastingSum ? Cast::result
                                 : Cast::nothing);
  }
  return true;
}

}  // namespace hep
