// Who takes part, in an executor that masks ranks. In any other, all of this is constant.
//
// The host rewrites the active ranks and the other peer tables between calls, and captured graphs
// follow. In those tables a masked rank's experts belong to nobody, its notify is an empty one,
// and its region is this rank's own. So the kernels need only not wait for it, nor use its rail.
#pragma once

#include "common/formats.cuh"

namespace hep {

constexpr bool kMasking = HEP_MASKING;

__device__ __forceinline__ ActiveRank active_rank(const DevComm& comm, int number) {
  return reinterpret_cast<const ActiveRank*>(comm.active_ranks + 1)[number];
}

__device__ __forceinline__ bool is_masked(const DevComm& comm, int rank) {
  return kMasking && active_rank(comm, rank).masked;
}

__device__ __forceinline__ u32 generation(const DevComm& comm) {
  return kMasking ? comm.active_ranks->generation : 0;
}

__device__ __forceinline__ int forwarder_link_count(const DevComm& comm) {
  return kMasking ? comm.active_ranks->forwarder_links : comm.nodes - 1;
}

// The sources that this rank now forwards for, itself included.
__device__ __forceinline__ int stream_count(const DevComm& comm) {
  return kMasking ? comm.active_ranks->streams : comm.streams;
}

__device__ __forceinline__ int stream_at(const DevComm& comm, int number) {
  return kMasking ? active_rank(comm, number).stream : number;
}

// What this rank's notify says. A masked rank that wakes up late then agrees with nobody, and
// neither does one with a global scale of its own.
__device__ __forceinline__ u64 signature_of(const DevComm& comm, const KernelArgs& args) {
  const u64 signature = args.signature ^ static_cast<u64>(global_scale_bits(args)) << 16;
  return kMasking && signature != kRefused ? signature ^ generation(comm) : signature;
}

}  // namespace hep
