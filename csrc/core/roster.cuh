// Who takes part, in an executor that masks ranks. In any other, all of this is constant.
//
// The host rewrites the roster and the world's other tables between calls, and captured graphs
// follow. In those tables a masked rank's experts belong to nobody, its greeting is an empty one,
// and its region is this rank's own. So the kernels need only not wait for it, nor use its rail.
#pragma once

#include "core/abi.cuh"

namespace hep {

constexpr bool kMasking = HEP_MASKING;

// backend/_tuned/_wiring.py writes it.
struct Roster {
  u32 generation;  // How often the mask has been set.
  int home_links, streams;

  // A line for each rank follows. The first `streams` also list the streams in use, ascending.
  struct Line {
    int masked, stream;
  };
  __device__ Line line(int number) const { return reinterpret_cast<const Line*>(this + 1)[number]; }
};

__device__ __forceinline__ bool is_masked(const World& world, int rank) {
  return kMasking && world.roster->line(rank).masked;
}

__device__ __forceinline__ u32 generation(const World& world) {
  return kMasking ? world.roster->generation : 0;
}

__device__ __forceinline__ int home_link_count(const World& world) {
  return kMasking ? world.roster->home_links : world.nodes - 1;
}

// The sources that this rank now forwards for, itself included.
__device__ __forceinline__ int stream_count(const World& world) {
  return kMasking ? world.roster->streams : world.streams;
}

__device__ __forceinline__ int stream_at(const World& world, int number) {
  return kMasking ? world.roster->line(number).stream : number;
}

// What this rank's greeting says. A masked rank that wakes up late then agrees with nobody.
__device__ __forceinline__ u64 signature_of(const World& world, const Call& call) {
  return kMasking && call.signature != kRefused ? call.signature ^ generation(world)
                                                : call.signature;
}

}  // namespace hep
