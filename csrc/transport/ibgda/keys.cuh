// From addresses in the symmetric heap to what a NIC needs. Each chunk of it has its own keys.
#pragma once

#include "transport/ibgda/state.cuh"
#include "transport/ibgda/wqe.cuh"

namespace hep::ibgda {

// A place, and the bytes from there to the end of its chunk.
struct Span {
  Place place;
  u64 bytes;
};

struct Keys {
  const Job& job;
  const Nics& nics;
  u32 nic;

  __device__ Span local(u64 address) const {
    const u64 chunk = (address - job.heap_base) >> nics.log2_chunk;
    const Key key = pick(nics.near_local_keys, nics.far_local_keys, chunk);
    return {{address, key.key}, key.end - address};
  }

  // `peer`'s side of an address in this rank's heap.
  __device__ Span remote(u64 address, int peer) const {
    const u64 offset = address - job.heap_base;
    const u64 chunk = offset >> nics.log2_chunk;
    const Key key = pick(nics.near_remote_keys, nics.far_remote_keys, chunk * job.ranks + peer);
    return {{job.remote_heaps[peer] + offset, key.key}, key.end - offset};
  }

 private:
  __device__ Key pick(const Key* near, const Key* far, u64 row) const {
    const u64 index = row * nics.count + nic;
    return index < kNearKeys ? near[index] : far[index - kNearKeys];
  }
};

}  // namespace hep::ibgda
