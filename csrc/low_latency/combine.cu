// A low-latency combine. kNotify sends and kMove receives, in one launch or in two.
#include "low_latency/weights.cuh"

namespace hep {

// Where to write a sum for `source`: in a `segment` there, or across nodes in the send buffer.
__device__ __forceinline__ Slot outgoing_slot(const Block& block, int source, int segment,
                                              int index) {
  const DevComm& comm = block.comm;
  if (Transport::kPresent && !block.in_node(source))
    return slot_at(block, comm.region, comm.send_buffer, source, index);
  return slot_on(block, source - comm.first_rank, segment, index);
}

// Describes the sum of the list's `rows` to `source`, which weights a single row itself. In this
// node it may also read that row in place, unless the call is a started one, whose caller may
// overwrite its rows between the halves.
__device__ __forceinline__ Partial describe(const Block& block, Operand* list, int rows,
                                            int source) {
  Partial partial = partial_for(block, list, rows, !kBlockScaled && source == block.comm.rank, 0);
  const bool remote = Transport::kPresent && !block.in_node(source);
  if (partial.place == kInPlace && (remote || !(block.args.phases & kMove)))
    partial = {kSummed, kUnitWeight, 0};
  if (remote) partial.offset = block.epoch();  // Marks the slot for `post_sums`.
  if (block.args.phases & kWeigh && rows == 1) {
    partial.weight = list->weight;
    __syncwarp();
    list->weight = kUnitWeight;
  }
  return partial;
}

// Lists an entry's rows, whose sum goes to its source. Where rows go apart, only that of `slot`.
__device__ __forceinline__ Sum list_for_source(const Block& block, const Worker& worker, int number,
                                               int slot, Span span, bool& ok) {
  const DevComm& comm = block.comm;
  const bool weighs = block.args.phases & kWeigh;
  const Entry entry = *Route(block).entry(number);
  const int source = entry.segment, index = block.index_at(entry.position);
  Operand* list = operands_of(block, worker, 0);
  int rows, segment = comm.rank;
  if (rarely(ptx::uniform(rows_go_apart(block)))) {
    const int row = ptx::uniform(Route(block).targets(number)[slot]);
    const bool posted =
        Transport::kPresent && !block.in_node(source) && further_slots(block, number) >> slot & 1;
    if (row == kElsewhere || ptx::uniform(posted)) return {};
    rows = row != kDropped;
    segment = segment_of_slot(comm, source, slot);
    __syncwarp();
    *list = {block.args.x + row * block.args.x_stride, static_cast<u32>(slot), 0, 1};
    __syncwarp();
  } else {
    if (slot) return {};
    rows = list_expert_rows(block, worker, number, 1, /*by_slot=*/weighs).count;
    if (rarely(weighs && rows > 1)) ok = ok && weigh_list(block, list, rows, source, index);
  }
  const Slot to = outgoing_slot(block, source, segment, index);
  const Partial partial = describe(block, list, rows, source);
  if (lane_id() == 0) *link::write(&partial_of(to.row)) = partial;
  if (rarely(block.args.metadata_pitch) && span.begin == 0)
    return_values(block, number, 1, reinterpret_cast<float*>(to.metadata));
  return {ok && partial.place == kSummed ? to.row : nullptr, rows};
}

// A warp sends a rank of another node the slots that this call has filled for it.
__device__ __forceinline__ bool post_sums(const Block& block, const Transport& transport,
                                          int rank) {
  const DevComm& comm = block.comm;
  const Outgoing from{comm.send_buffer, rank, sizeof(Partial)};
  return post_slots(block, transport, rank, from, [&](int channel, int index) {
    char* row = comm.region + token_slot(block, comm.send_buffer, rank, channel, index);
    return static_cast<u64>(partial_of(row).offset) == block.epoch();
  });
}

// Lists the rows that came apart from one rank for a token, if slot `first` is the first of
// several. Their sum takes its place.
__device__ __forceinline__ Sum list_rows_apart(const Block& block, const Worker& worker, int index,
                                               int first) {
  const DevComm& comm = block.comm;
  const u16* owners = Route(block).owners(0, blockIdx.x, index);
  const u32 rank = owners[first];
  const u64 slots = rank == kNobody ? 0 : slots_within(comm, owners, rank, rank + 1);
  if (!ptx::uniform(__popcll(slots) > 1 && __ffsll(slots) - 1 == first)) return {};
  const auto row_of = [&](int slot) {
    const int segment =
        slot == first ? first_segment(block, rank, slot) : segment_of_slot(comm, comm.rank, slot);
    return own_slot(block, segment, index).row;
  };
  Operand* list = operands_of(block, worker, 0);
  int rows = 0;
  ROLLED for (int base = 0; base < comm.top_k; base += kWarpSize) {
    const int slot = base + lane_id();
    const bool has = slots >> slot & 1 && partial_of(row_of(slot)).place != kNowhere;
    const u32 lanes = __ballot_sync(kAllLanes, has);
    if (has)
      list[rows + __popc(lanes & lanes_below())] = {
          row_of(slot), static_cast<u32>(weights_of(block, comm.rank, index)[slot]), 0, 1};
    rows += __popc(lanes);
  }
  __syncwarp();
  if (rows == 0) return {};
  if (lane_id() == 0) partial_of(row_of(first)) = {kSummed, kUnitWeight, 0};
  return {row_of(first), rows};
}

// Lists the ranks' partial sums for one of this channel's tokens.
__device__ __forceinline__ Sum list_for_output(const Block& block, const Worker& worker, int index,
                                               Span span) {
  const DevComm& comm = block.comm;
  Counters& counters = *comm.counters;
  const auto rank_of = [&](JobSlot own) -> u32 {
    return Route(block).owners(0, blockIdx.x, index)[own.slot];
  };
  const auto locate = [&](JobSlot own, u32 rank, int first_slot) {
    const bool has = rank != kNobody && own.slot == first_slot;
    char* row = own_slot(block, has ? first_segment(block, rank, own.slot) : 0, index).row;
    Partial partial = has ? partial_of(row) : Partial{kNowhere, kUnitWeight, 0};
    if (rarely(block.args.phases & kWeigh) && partial.weight < kMaxTopK)
      partial.weight = weights_of(block, comm.rank, index)[partial.weight];
    count_arrivals(block, counters.combine_nvlink, counters.combine_rail,
                   partial.place != kNowhere && span.begin == 0, rank);
    if (partial.place == kNowhere) return Operand{};
    if (partial.place == kSummed) return Operand{row, partial.weight};
    return Operand{expert_rows_of(block, rank - comm.first_rank) + partial.offset, partial.weight};
  };
  const PartialSums found =
      list_partial_sums(block, worker, 1, rank_of, [](JobSlot, u32) { return kAllLanes; }, locate);
  float* values;
  const Sum sum = last_sum(block, worker, block.first_token(blockIdx.x) + index, found, values);
  if (rarely(block.args.metadata_pitch) && span.begin == 0)
    collect_values(block, 1, values, rank_of, [&](int, u32 rank) {
      return reinterpret_cast<const float*>(own_slot(block, rank, index).metadata);
    });
  return sum;
}

// A worker's part in a pass. All passes share one copy of the sum's code, which is then fetched
// once. Where rows go apart, a job is one slot of an entry or of a token.
__device__ __forceinline__ bool run_pass(const Block& block, const Worker& worker, Pass pass,
                                         Channel channel) {
  const int shift = pass != kReceiving && rows_go_apart(block) ? SlotLanes(block.comm).shift : 0;
  const int jobs = pass == kSending ? channel.entries : block.tokens_in(blockIdx.x);
  const int rounds = pass == kSending ? 2 << shift : pass == kReceiving;
  bool ok = true;
  for_each_share(block, pass, jobs << shift, rounds, [&](int job, Span span) {
    const int item = job >> shift, slot = job - (item << shift);
    if (slot >= block.comm.top_k) return;
    Sum sum;
    if (pass == kSending)
      sum = list_for_source(block, worker, channel.first_entry + item, slot, span, ok);
    else if (rarely(pass == kRankSums))
      sum = list_rows_apart(block, worker, item, slot);
    else
      sum = list_for_output(block, worker, item, span);
    reduce(block, worker, sum, 1, span,
           pass == kReceiving ? Operands::partial_sums : Operands::expert_rows,
           pass == kReceiving ? Cast::operands : Cast::result);
  });
  return ok;
}

// Tells the owners of zero-copy buffers that this block has read them. An owner then waits
// for that from its node, so that its caller may refill it. The whole block calls it, once it has
// met.
__device__ __forceinline__ void release_zero_copy(const Block& block) {
  const DevComm& comm = block.comm;
  const int local = threadIdx.x;
  if (local >= comm.node_size || local == block.local()) return;
  if (block.shared.zero_copy_buffers[local])
    set_flag(block, local, flag_offset(block, comm.node_flags, block.local(), blockIdx.x));
  if (block.args.zero_copy)
    await_flag(block, flag_offset(block, comm.node_flags, local, blockIdx.x),
               comm.first_rank + local, Until::deadline, /*timed=*/false);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    low_latency_combine(const __grid_constant__ DevComm comm,
                        const __grid_constant__ KernelArgs args) {
  Block block(comm, args);
  const Channel channel = Route(block).channel(blockIdx.x);
  const WorkspaceGuard guard(block);
  if (!block.open() || !guard.enter(block)) return;
  const Worker worker(own_warp());
  const bool works = worker.number < kWorkers;

  bool ok = true;
  if (args.phases & kNotify) {
    if (rarely(args.phases & kWeigh)) ok = send_weights(block, channel, /*pushes=*/!works);
    if (!works) push_headers(block);
  }
  const Pass first_received = rows_go_apart(block) ? kRankSums : kReceiving;
  ROLLED for (Pass pass = args.phases & kNotify ? kSending : first_received;;
              pass = pass == kSending ? first_received : kReceiving) {
    if (pass == first_received && !(args.phases & kMove && await_all(block))) return;
    if (!all_in_block(ok && (!works || run_pass(block, worker, pass, channel)))) return;
    if (pass == kReceiving) return release_zero_copy(block);
    if (pass == kSending)
      notify_all(block, [&](const Transport& transport, int rank) {
        return post_sums(block, transport, rank);
      });
    if constexpr (Transport::kPresent) __syncthreads();  // After a call: see `ptx::uniform`.
  }
}

}  // namespace hep
