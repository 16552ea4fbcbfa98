// Every access to a peer's memory goes through these wrappers. In an ordinary build they do
// nothing.
//
// A build with the link model gives ranks that share a GPU the delays and the rate of NVLink. There
// a peer's address has the peer's number in bits that no real address uses, and only a wrapper
// takes it out. So an access that goes round the model faults.
#pragma once

#include "common/abi.cuh"

namespace hep::link {

constexpr bool kModelled = HEP_LINK_MODEL;

namespace model {

constexpr int kPeerShift = 52;
constexpr int kPeers = 16;  // Further ranks of a node share these ranks' accounts.
// Booking takes a trip to memory, so it is done for this many bytes at a time.
constexpr u32 kBookedBytes = 64 << 10;

enum Direction : int { kIn, kOut };

// A block's traffic with one peer, in one direction.
struct Account {
  u64 free_at;  // When both ends will have carried the bytes booked so far.
  u32 unbooked;
};

// At the end of a block's shared memory.
struct State {
  Account accounts[kPeers][2];
  char* const* regions;
  i64 clocks;
  u32 local, read_ns, ns_per_mib;
};

__device__ __forceinline__ State& state() {
  return *reinterpret_cast<State*>(ptx::dynamic_shared() + kSharedBytes - sizeof(State));
}

// The peer's index in the node, or -1 for this rank's own memory.
__device__ __forceinline__ int peer_of(const void* address) {
  return static_cast<int>(reinterpret_cast<u64>(address) >> kPeerShift) - 1;
}

// Books time on one direction of a rank's port, and gives the end of that time.
__device__ __forceinline__ u64 book(int local, int direction, u64 now, u64 ns) {
  u64* clock = reinterpret_cast<u64*>(state().regions[local] + state().clocks) + direction;
  __builtin_assume(__isGlobal(clock));
  atomicMax(clock, now);
  return atomicAdd(clock, ns) + ns;
}

// A thread counts bytes that cross to or from `peer`. Gives the time before which they cannot have.
__device__ __forceinline__ u64 carry(int peer, Direction direction, u32 bytes, u64 now) {
  if (!state().ns_per_mib) return 0;
  Account& account = state().accounts[peer % kPeers][direction];
  if (rarely(atomicAdd(&account.unbooked, bytes) + bytes >= kBookedBytes)) {
    const u64 ns = u64{atomicExch(&account.unbooked, 0u)} * state().ns_per_mib >> 20;
    account.free_at = max(book(state().local, direction, now, ns), book(peer, !direction, now, ns));
  }
  return account.free_at;
}

// When an access to a peer that starts now ends: after `delay_ns`, and after the bytes that are
// ahead of it.
__device__ __forceinline__ u32 end_of(const void* address, Direction direction, u32 bytes,
                                      u32 delay_ns) {
  const u64 now = ptx::now_ns();
  return max(now + delay_ns, carry(peer_of(address), direction, bytes, now));
}

__device__ __forceinline__ bool is_before(u32 time) {
  return static_cast<int>(time - static_cast<u32>(ptx::now_ns())) > 0;
}

// It does not pause, which in a branch would end the proof of `ptx::uniform`.
__device__ __forceinline__ void hold_until(u32 time) {
  while (is_before(time)) {
  }
}

}  // namespace model

constexpr int kStateBytes = kModelled ? sizeof(model::State) : 0;

// The whole block calls it before its first barrier.
__device__ __forceinline__ void open(const DevComm& comm) {
  if (!kModelled) return;
  model::State& state = model::state();
  if (threadIdx.x < 2 * model::kPeers) state.accounts[threadIdx.x / 2][threadIdx.x % 2] = {};
  if (threadIdx.x != 0) return;
  state.regions = comm.regions;
  state.clocks = comm.link_clocks;
  state.local = comm.rank - comm.first_rank;
  state.read_ns = comm.link_read_ns;
  state.ns_per_mib = comm.link_ns_per_mib;
}

// What stands for `address`, in the memory of rank `local` of the node. Null stays null.
__device__ __forceinline__ char* on_rank(const DevComm& comm, int local, char* address) {
  if (!kModelled || !address || comm.first_rank + local == comm.rank) return address;
  return address + (static_cast<u64>(local + 1) << model::kPeerShift);
}

// The address alone, for a copy whose time a `Timer` keeps.
template <class T>
__device__ __forceinline__ T* real(T* address) {
  if constexpr (!kModelled) return address;
  return reinterpret_cast<T*>(reinterpret_cast<u64>(address) & ((1ull << model::kPeerShift) - 1));
}

// A thread makes one trip for `bytes` from `address` on. Loads that depend on them need another.
template <class T>
__device__ __forceinline__ T* read(T* address, u32 bytes = sizeof(T)) {
  if (kModelled && model::peer_of(address) >= 0)
    model::hold_until(model::end_of(address, model::kIn, bytes, model::state().read_ns));
  return real(address);
}

// A thread is about to store a few `bytes` from `address` on. They are booked with the next rows.
template <class T>
__device__ __forceinline__ T* write(T* address, u32 bytes = sizeof(T)) {
  if (const int peer = model::peer_of(address); kModelled && peer >= 0)
    atomicAdd(&model::state().accounts[peer % model::kPeers][model::kOut].unbooked, bytes);
  return real(address);
}

// A thread is about to store a word that the peer polls, which goes one way. The rows that it
// stands for have had their time on the link: see `Timer`.
__device__ __forceinline__ u64* signal(u64* word) {
  if (kModelled && model::peer_of(word) >= 0)
    model::hold_until(ptx::now_ns() + model::state().read_ns / 2);
  return real(word);
}

// The same for a whole warp, whose next writes are signals that travel side by side.
__device__ __forceinline__ void signal_node() {
  if constexpr (kModelled) {
    const u32 end = ptx::now_ns() + model::state().read_ns / 2;
    while (__any_sync(kAllLanes, model::is_before(end))) ptx::pause();
  }
}

// When a warp's asynchronous copies end. All lanes call every method together.
class Timer {
 public:
  // Each lane that `has` one starts to load `bytes`, in `trips` that follow each other.
  __device__ void start_read(bool has, const void* address, u32 bytes, u32 trips = 1) {
    start(has, address, model::kIn, bytes, trips);
  }

  // Each lane that `has` one starts to store `bytes`. They end once the link has taken them.
  __device__ void start_write(bool has, const void* address, u32 bytes) {
    start(has, address, model::kOut, bytes, 0);
  }

  __device__ void await() {
    if constexpr (kModelled) {
      while (rarely(__any_sync(kAllLanes, end && model::is_before(end)))) ptx::pause();
      end = 0;
    }
  }

 private:
  __device__ void start(bool has, const void* address, model::Direction direction, u32 bytes,
                        u32 trips) {
    if constexpr (kModelled) {
      if (has && model::peer_of(address) >= 0) {
        const u32 own = model::end_of(address, direction, bytes, trips * model::state().read_ns);
        if (!end || static_cast<int>(own - end) > 0) end = own | 1;
      }
      __syncwarp();
    }
  }

  u32 end = 0;  // Zero is nothing to wait for.
};

}  // namespace hep::link
