// What a batch of sums adds up: each job's list of operands, and the one list of terms that a
// worker makes of those.
#pragma once

#include "common/fp8_sums.cuh"

namespace hep {

constexpr u32 kUnitWeight = 0x3f800000u;

// What a sum adds up. A partial sum may be left to its reader, as its experts' rows and their
// weights. The reader rounds it as its rank would have, so that changes no bit.
enum class Operands { expert_rows, partial_sums };

// A job's sum, as its lane has it. With no `out` there is nothing to do, and with no operands the
// sum is zero.
struct Sum {
  char* out = nullptr;
  int operands = 0;
};

// A row in a sum's list.
struct alignas(16) Operand {
  const char* row;
  u32 weight;
  u16 contributor;  // The rank or node that it comes from.
  u16 rows;         // In a partial sum's first row, how many it has. In its others, none.
};

// A summing worker's list follows its stages. It has room for a token's slots and a bias, and if
// those are few, for several tokens'.
constexpr int kListRows = round_up(kMaxTopK + 1, 8);
constexpr int kStages = (kSlotBytes - kListRows * sizeof(Operand)) / kStripeBytes;

__device__ __forceinline__ Operand* operands_of(const Block& block, const Worker& worker, int job) {
  return at<Operand>(worker.at(kStages * kStripeBytes), 0) + job * (block.comm.top_k + 1);
}

// The most jobs whose lists fit, and whose slots take one round of lanes.
__device__ __forceinline__ int most_sums(const DevComm& comm) {
  return min(SlotLanes(comm).jobs(), kListRows / (comm.top_k + 1));
}

// An operand of a batch, with what is to be done with it.
struct alignas(16) Term {
  enum Mark : u32 {
    kWeighted = 1,      // It is part of a weighted sum, which is rounded on its own.
    kEndsWeighted = 2,  // It is the last of those.
    kWhole = 4,         // That sum, or else the row, is the job's result as it is.
    kEndsJob = 8,
    kFp8 = 16,
  };
  static constexpr int kJobShift = 5;

  const char* row;
  float weight;
  u32 marks;

  __device__ bool is_fp8() const { return kBlockScaled && marks & kFp8; }
};

// Rewrites the lists of `jobs`, as bits, to one list of terms. Gives its end.
__device__ __forceinline__ Term* list_terms(const Block& block, const Worker& worker, Sum sum,
                                            u32 jobs, Operands kind, Cast cast) {
  const bool experts = kind == Operands::expert_rows;
  Term* terms = reinterpret_cast<Term*>(operands_of(block, worker, 0));
  ROLLED for (; jobs; jobs &= jobs - 1) {
    const int job = __ffs(jobs) - 1, count = __shfl_sync(kAllLanes, sum.operands, job);
    const Operand* list = operands_of(block, worker, job);
    ROLLED for (int first = 0; first < count; first += kWarpSize) {
      const int place = min(first + lane_id(), count - 1);
      const Operand own = list[place];
      const bool last = place == count - 1;
      const bool ends = last | (!experts & (list[place + !last].rows != 0));
      bool weighted = (own.rows != 1) | (own.weight != kUnitWeight);
      if (experts) weighted = __any_sync(kAllLanes, weighted) | (count > kWarpSize);
      const bool whole = experts & (weighted | (count == 1));
      const bool fp8 = kBlockScaled && cast == Cast::operands && !(last && block.args.bias);
      __syncwarp();
      terms[place] = {own.row, __uint_as_float(own.weight),
                      weighted * Term::kWeighted | ends * Term::kEndsWeighted |
                          whole * Term::kWhole | last * Term::kEndsJob | fp8 * Term::kFp8 |
                          job << Term::kJobShift};
    }
    terms += count;
  }
  __syncwarp();
  return terms;
}

}  // namespace hep
