// Ranks whose calls went to different workspaces would each wait for notifies that never come.
//
// So a rank that has waited long tells every rank where it has stalled, and in which call. Once all
// have stalled in one call, but not in one workspace, all see that. Each then skips the call, and
// counts it in the others' workspaces too, which leaves every workspace in step.
#pragma once

#include "notify/layout.cuh"

namespace hep {

constexpr u64 kPatienceNs = 50'000'000;
constexpr u32 kPollsPerLook = 64;

// Tells the host that a call was skipped, with each rank's `header_from(rank)`, unless it has yet
// to take an earlier fault. One block calls it, whole.
template <class HeaderFrom>
__device__ __forceinline__ void report_skip(const Block& block, HeaderFrom header_from) {
  const DevComm& comm = block.comm;
  FaultRecord& record = comm.report->fault;
  if (__syncthreads_or(ptx::load_relaxed(&record.fault) != 0)) return;
  ROLLED for (int rank = threadIdx.x; rank < comm.ranks; rank += kThreads) {
    const Header header = header_from(rank);
    comm.signatures[rank] = header.signature;
    if (rank == comm.rank) record = {0, 0, 0, static_cast<u64>(header.bad_token), header.detail};
  }
  __syncthreads();
  if (threadIdx.x == 0)
    ptx::store_release<Scope::sys>(&record.fault, static_cast<u64>(Fault::skipped));
}

// One word, so that it needs no fence. Each field holds the low bits of its number.
struct Stall {
  u64 word;

  // The epoch shows that the word is fresh. The device's count of `calls` is the same on all ranks,
  // unless their streams take calls in different orders, which the host's call id tells apart.
  static __device__ Stall of(const Block& block, u64 calls) {
    return {calls << 40 | (block.args.call_id & 0xffff) << 24 | (block.epoch() & 0x7fffff) << 1 |
            (block.args.signature == kRefused)};
  }

  __device__ u64 calls() const { return word >> 40; }
  __device__ bool is_of(const Block& block) const { return word == of(block, calls()).word; }
  __device__ bool refused() const { return word & 1; }
  __device__ bool in_call_of(Stall other) const { return word && word >> 24 == other.word >> 24; }
};

// Consecutive calls of a workspace alternate between two words, as with notifies.
__device__ __forceinline__ i64 stall_offset(const DevComm& comm, int rank, int place) {
  return comm.stalls + (rank * 2 * comm.workspaces + place) * 8;
}

__device__ __forceinline__ i64 own_stall_offset(const Block& block) {
  return stall_offset(block.comm, block.comm.rank, 2 * block.comm.workspace + (block.epoch() & 1));
}

__device__ __forceinline__ Stall stall_at(const Block& block, i64 offset) {
  return {ptx::load_relaxed(at<u64>(block.comm.region, offset))};
}

__device__ __forceinline__ Epochs* epochs_of(const DevComm& comm, int workspace) {
  return comm.epochs + (workspace - comm.workspace) * comm.most_channels;
}

// What this rank says if it stalls in this call. A whole warp asks, with a lane for each workspace.
__device__ __forceinline__ Stall stall_here(const Block& block) {
  const DevComm& comm = block.comm;
  const bool other = lane_id() < comm.workspaces && lane_id() != comm.workspace;
  const u32 calls = other ? epochs_of(comm, lane_id())->latest : 0;
  return Stall::of(block, block.epoch() + __reduce_add_sync(kAllLanes, calls));
}

// Tells every rank. The first block calls it, whole.
__device__ __forceinline__ void announce_stall(const Block& block) {
  const DevComm& comm = block.comm;
  const u64 word = stall_here(block).word;
  const i64 offset = own_stall_offset(block);
  ROLLED for (int base = own_warp() * kWarpSize; base < comm.ranks; base += kThreads) {
    const int rank = base + lane_id();
    const bool live = rank < comm.ranks && !is_masked(comm, rank);
    if (live && block.in_node(rank))
      ptx::store_relaxed(
          link::signal(at<u64>(block.shared.regions[rank - comm.first_rank], offset)), word);
    if constexpr (Transport::kPresent)
      transport_of(block, 0).credit(block.wait, live && !block.in_node(rank) ? rank : kNoPeer,
                                    offset, word);
  }
  __syncthreads();
}

// The place of the word in which `rank` has stalled in the same call as `own`, or -1.
__device__ __forceinline__ int find_stall(const Block& block, int rank, Stall own) {
  int place = 2 * block.comm.workspaces - 1;
  ROLLED while (place >= 0 &&
                !stall_at(block, stall_offset(block.comm, rank, place)).in_call_of(own)) {
    --place;
  }
  return place;
}

// Whether `rank` has stalled in this call, but in another workspace. It then sends nothing here.
// The first block may have abandoned the call already, which changes the count but not its word.
// A whole warp asks, with a lane for each place.
__device__ __forceinline__ bool has_stalled_elsewhere(const Block& block, int rank) {
  const DevComm& comm = block.comm;
  const Stall said = stall_at(block, own_stall_offset(block)), counted = stall_here(block);
  const int place = min(lane_id(), 2 * comm.workspaces - 1);
  const Stall other = stall_at(block, stall_offset(comm, rank, place));
  return __any_sync(kAllLanes, place / 2 != comm.workspace &&
                                   other.in_call_of(said.is_of(block) ? said : counted));
}

// The other workspaces in which ranks have stalled in this call, as bits. None until all ranks
// have.
__device__ __forceinline__ u32 rival_workspaces(const Block& block) {
  const DevComm& comm = block.comm;
  const Stall own = stall_at(block, own_stall_offset(block));
  if (!own.is_of(block)) return 0;
  u32 workspaces = 0;
  ROLLED for (int rank = 0; rank < comm.ranks; ++rank) {
    if (is_masked(comm, rank)) continue;
    const int place = find_stall(block, rank, own);
    if (place < 0) return 0;
    workspaces |= 1u << place / 2;
  }
  return workspaces & ~(1u << comm.workspace);
}

// Counts this call in the `rivals`, and tells the host. A rank's workspace stands in for its
// signature. The first block calls it, whole.
__device__ __forceinline__ void abandon_call(const Block& block, u32 rivals) {
  const DevComm& comm = block.comm;
  ROLLED for (; rivals; rivals &= rivals - 1) {
    ROLLED for (int channel = threadIdx.x; channel < comm.most_channels; channel += kThreads) {
      ++epochs_of(comm, __ffs(rivals) - 1)[channel].latest;
    }
  }
  if (block.args.signature == kRefused) return;
  const Stall own = stall_at(block, own_stall_offset(block));
  report_skip(block, [&](int rank) {
    const int place = max(0, find_stall(block, rank, own));
    const bool refused = stall_at(block, stall_offset(comm, rank, place)).refused();
    return Header{refused ? kRefused : static_cast<u64>(place / 2), 0, 0, 0, 0, block.args.call_id};
  });
}

}  // namespace hep
