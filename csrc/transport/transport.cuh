// What a transport must do.
//
// A build names one transport header in HEP_TRANSPORT, which defines `hep::Transport` as below.
// Every rank has a region of the same size, and the verbs address it by byte offset. `peer` is a
// rank of the group on another node.
//
// All 32 lanes of a warp call a verb together, and get the same answer: false if the transport
// failed or timed out, which it has reported through the `TimedWait`. Many warps call at once, to
// the same peer and on the same queue too. What a verb starts needs no later call to be delivered.
//
//   static constexpr bool kPresent;
//   char* region;       This rank's.
//   const void* state;  Whatever the backend set up on the device for its transport.
//   int queue;          Any number from 0 up. Different numbers should spread over queue pairs.
//
//   bool post(const TimedWait&, int peer, Put put, Signal signal = {}) const;
//     Starts a batch to one peer: each lane's own `put`, and then the warp's one `signal`. Puts may
//     land in any order. The signal lands after them, and after this warp's earlier puts to that
//     peer on this queue. Signals may overtake each other. An empty batch costs nothing.
//
//   bool credit(const TimedWait&, int peer, u64 to, u64 value) const;
//     Each lane sets a 64-bit word, whole, on a peer of its own, or passes kNoPeer. A credit says
//     that this rank has read something. It brings no data, so it is ordered with nothing.
//
//   bool flush(const TimedWait&, int peer) const;
//     Waits until this warp's earlier puts to that peer on this queue have landed. Their sources
//     are then free, and they come before any later signal on this queue, whichever warp posts it.
#pragma once

#include "common/wait.cuh"

namespace hep {

constexpr int kNoPeer = -1;

// A copy from this rank's region to the peer's. Some lane has acquired the source at `gpu` scope.
struct Put {
  u64 to = 0, from = 0;
  u64 bytes = 0;  // A multiple of 16. With 0 there is no put.
};

// A value for a 64-bit word of the peer's region. A NIC sets 32 bits in one request, but 64 in two.
struct Signal {
  enum Width { kNone, k32, k64 };

  u64 to = 0, value = 0;
  Width width = kNone;
};

__device__ __forceinline__ Signal signal64(u64 to, u64 value) { return {to, value, Signal::k64}; }

// Sets the word's low half. Its reader must ignore the high half.
__device__ __forceinline__ Signal signal32(u64 to, u32 value) { return {to, value, Signal::k32}; }

// For a transport that takes a batch one put at a time.
__device__ __forceinline__ Put put_of_lane(Put put, int lane) {
  return {__shfl_sync(kAllLanes, put.to, lane), __shfl_sync(kAllLanes, put.from, lane),
          __shfl_sync(kAllLanes, put.bytes, lane)};
}

}  // namespace hep
