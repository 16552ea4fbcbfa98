// A routing as a handle stores it, and the placement's tables. backend/cuda/routes.py sizes
// them.
#pragma once

#include "common/block.cuh"

namespace hep {

constexpr u32 kNobody = 0xffff;  // In place of a rank or a bin: the slot chose no expert.

// Bins number the experts rank by rank. After each rank's experts comes one more bin, which
// counts the tokens that go to that rank.
struct Placement {
  const u32* by_expert;  // owner << 16 | bin
  const u32* by_bin;     // owner << 16 | expert, or 0 for the expert in a rank's last bin
  const u32* first_bin;  // [ranks + 1]

  __device__ explicit Placement(const Block& block)
      : by_expert(block.args.placement),
        by_bin(by_expert + block.args.experts),
        first_bin(by_bin + block.args.experts + block.comm.ranks) {}
};

// A token's slots are stored as 16-bit numbers, padded with kNobody to whole 16-byte vectors.
__device__ __forceinline__ int slot_stride(const DevComm& comm) { return round_up(comm.top_k, 8); }

// Which of a token's slots hold a number in [first, end), as bits.
__device__ __forceinline__ u64 slots_within(const DevComm& comm, const u16* slots, u32 first,
                                            u32 end) {
  u64 found = 0;
  ROLLED for (int slot = 0; slot < comm.top_k; slot += 8) {
    const uint4 vector = *reinterpret_cast<const uint4*>(slots + slot);
    const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
    u32 bits = 0;
#pragma unroll
    for (int half = 0; half < 8; ++half)
      bits |= ((words[half / 2] >> 16 * (half % 2) & 0xffff) - first < end - first) << half;
    found |= static_cast<u64>(bits) << slot;
  }
  return found;
}

// A target is the slot's row in the output, or in the plain layout its local expert.
constexpr int kElsewhere = -1, kDropped = -2;

struct Route {
  const DevComm& comm;
  const KernelArgs& args;

  __device__ explicit Route(const Block& block) : comm(block.comm), args(block.args) {}

  __device__ Channel& channel(int channel) const {
    return reinterpret_cast<Channel*>(args.route)[channel];
  }

  // The rank that each slot of a token chose, for every stream that this rank forwards.
  __device__ u16* owners(int stream, int channel, int index) const {
    const i64 token =
        (static_cast<i64>(stream) * gridDim.x + channel) * comm.channel_tokens + index;
    return reinterpret_cast<u16*>(&this->channel(gridDim.x)) + token * slot_stride(comm);
  }

  // One after each local expert, then the rows past the end.
  __device__ Gap* gaps() const { return reinterpret_cast<Gap*>(owners(comm.streams, 0, 0)); }

  // For each rank of the node, the tokens that came through it or a lower one, in a normal call.
  __device__ int* tokens_by_forwarder() const { return args.entries - comm.node_size; }

  // Each channel's entries are together, in ascending position.
  __device__ Entry* entry(int number) const {
    const int words = sizeof(Entry) / 4 + round_up(comm.top_k, 4);
    return reinterpret_cast<Entry*>(args.entries + static_cast<i64>(number) * words);
  }

  __device__ int* targets(int number) const { return reinterpret_cast<int*>(entry(number) + 1); }
};

}  // namespace hep
