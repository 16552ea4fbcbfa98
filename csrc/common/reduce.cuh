// Sums rows in float32. A worker streams the operands of a batch of sums through its share, a
// stripe at a time, with the rest of the share always on request. Results leave from registers.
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

// Under the link model, a stream of `bytes` of each term takes a trip for each round of its stages,
// and one for what it does with the last. It is timed as a whole, so that its loop is that of an
// ordinary build.
__device__ __forceinline__ void time_reads(link::Timer& timer, Term* terms, int count, int bytes) {
  ROLLED for (int first = 0; link::kModelled && first < count; first += kWarpSize) {
    Term& term = terms[min(first + lane_id(), count - 1)];
    const char* row = term.row;
    timer.start_read(first + lane_id() < count, row,
                     term.is_fp8() ? Fp8Rows::wire_bytes(bytes) : bytes,
                     ceil_div<u32>(count * ceil_div<u32>(bytes, kStripeBytes), kStages) + 1);
    term.row = link::real(row);
    __syncwarp();
  }
}

// Gives the first stripe of each term in turn, then the second of each, and so on. Each stage of
// the share holds one, and is requested again as soon as it has been read.
class StripeStream {
 public:
  __device__ StripeStream(const Worker& worker, Fp8Rows fp8_rows, const Term* first,
                          const Term* last, int begin, int end)
      : stages(worker.at(16 * lane_id())),
        fp8_rows(fp8_rows),
        first(first),
        last(last),
        next(first),
        offset(begin + 16 * lane_id()),
        end(end) {
    ROLLED do request(*next);
    while (stage);
  }

  __device__ __forceinline__ Stripe take() {
    return take([](const char* shared) { return Stripe::read(shared); });
  }

  // For a term that is FP8, whose stripe begins at `start` of a row.
  __device__ __forceinline__ Stripe take_fp8(u32 start) {
    return take([&](const char* shared) { return fp8_rows.read(shared, start); });
  }

 private:
  template <class Read>
  __device__ __forceinline__ Stripe take(Read read) {
    const Term term = *next;
    ptx::async_wait<kStages - 1>();
    const Stripe stripe = read(stages + stage);
    request(term);
    return stripe;
  }

  __device__ __forceinline__ void request(const Term& term) {
    if (term.is_fp8())
      fp8_rows.start_load(stages + stage, term.row, offset - 16 * lane_id(), end);
    else
      Stripe::start_load(stages + stage, term.row + offset, end - offset);
    ptx::async_commit();
    stage = stage == (kStages - 1) * kStripeBytes ? 0 : stage + kStripeBytes;
    if (++next != last) return;
    next = first;
    offset += kStripeBytes;
  }

  char* stages;
  Fp8Rows fp8_rows;
  const Term *first, *last, *next;
  u32 offset;  // The lane's, in a row.
  int end, stage = 0;
};

// The stripe from `start` on of the `job` whose first term is `term`. It leaves that at the job's
// last.
__device__ __forceinline__ Stripe sum_stripe(StripeStream& stream, int start, const Term*& term,
                                             int& job) {
  StripeSum total;
  ROLLED for (;; ++term) {
    Term own = *term;
    job = own.marks >> Term::kJobShift;
    if (own.is_fp8()) {
      Fp8Rows::add(total, stream.take_fp8(start));
    } else {
      Stripe stripe = stream.take();
      if (own.marks & Term::kWeighted) {
        StripeSum sum = StripeSum::weighted(stripe, own.weight);
        ROLLED while (!(own.marks & Term::kEndsWeighted)) {
          own = *++term;
          sum.add_weighted(stream.take(), own.weight);
        }
        stripe = sum.rounded();
      }
      if (own.marks & Term::kWhole) return stripe;
      total.add(stripe);
    }
    if (own.marks & Term::kEndsJob) return total.rounded();
  }
}

// Stores `span` of each of `count` jobs' sums. The operands are free on return, and a release that
// follows covers the sums. Only a block-scaled build heeds `cast`.
__device__ __forceinline__ void reduce(const Block& block, const Worker& worker, Sum sum, int count,
                                       Span span, Operands kind, Cast cast) {
  const int begin = span.begin * kItemBytes, end = span.end * kItemBytes, own = 16 * lane_id();
  const bool has = sum.out && lane_id() < count && begin < end;
  const bool casts = kBlockScaled && cast == Cast::result;
  link::Timer timer;
  timer.start_write(has, sum.out, casts ? Fp8Rows::wire_bytes(end - begin) : end - begin);
  sum.out = link::real(sum.out);
  const Fp8Rows fp8_rows(block.comm);
  const auto store = [&](const Stripe& stripe, int job, int offset) {
    char* row = from_lane(sum.out, job);
    if (casts)
      fp8_rows.store(stripe, row, offset, end);
    else
      stripe.store(row + offset + own, end - offset - own);
  };
  ROLLED for (u32 jobs = __ballot_sync(kAllLanes, has && !sum.operands); rarely(jobs);
              jobs &= jobs - 1) {
    ROLLED for (int offset = begin; offset < end; offset += kStripeBytes) {
      store({}, __ffs(jobs) - 1, offset);
    }
  }
  Term* first = reinterpret_cast<Term*>(operands_of(block, worker, 0));
  const Term* last = list_terms(block, worker, sum, __ballot_sync(kAllLanes, has), kind, cast);
  if (first != last) {
    time_reads(timer, first, last - first, end - begin);
    StripeStream stream(worker, fp8_rows, first, last, begin, end);
    ROLLED for (int offset = begin; offset < end; offset += kStripeBytes) {
      ROLLED for (const Term* term = first; term != last; ++term) {
        int job;
        const Stripe stripe = sum_stripe(stream, offset, term, job);
        store(stripe, job, offset);
      }
    }
  }
  timer.await();
  __syncwarp();
}

}  // namespace hep
