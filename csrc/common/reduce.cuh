// Sums rows in float32. A worker streams the operands of a batch of sums through its share, a
// stripe at a time, with the rest of the share always on request. Results leave from registers.
#pragma once

#include "common/terms.cuh"

namespace hep {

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

// The rows of a batch's terms. Each kind has a loop of its own, since every instruction in one
// counts.
enum class Rows { uncast, fp8, fp8_and_bias };

template <Rows rows>
__device__ __forceinline__ bool is_fp8(const Term& term) {
  return rows == Rows::fp8_and_bias ? term.is_fp8() : rows == Rows::fp8;
}

// Gives the first stripe of each term in turn, then the second of each, and so on. Each stage of
// the share holds one, and is requested again as soon as it has been read.
template <Rows rows>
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
  __device__ __forceinline__ Fp8Rows::Loaded take_fp8(u32 start) {
    return take([&](const char* shared) { return fp8_rows.read(shared, start); });
  }

 private:
  template <class Read>
  __device__ __forceinline__ auto take(Read read) {
    const Term term = *next;
    ptx::async_wait<kStages - 1>();
    const auto taken = read(stages + stage);
    request(term);
    return taken;
  }

  __device__ __forceinline__ void request(const Term& term) {
    if (is_fp8<rows>(term))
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
// last. FP8 terms have no weights, and neither has their bias.
template <Rows rows>
__device__ __forceinline__ Stripe sum_stripe(StripeStream<rows>& stream, int start,
                                             const Term*& term, int& job) {
  StripeSum total;
  ROLLED for (;; ++term) {
    Term own = *term;
    job = own.marks >> Term::kJobShift;
    if (is_fp8<rows>(own)) {
      Fp8Rows::add(total, stream.take_fp8(start));
    } else {
      Stripe stripe = stream.take();
      if (rows == Rows::uncast && own.marks & Term::kWeighted) {
        StripeSum sum = StripeSum::weighted(stripe, own.weight);
        ROLLED while (!(own.marks & Term::kEndsWeighted)) {
          own = *++term;
          sum.add_weighted(stream.take(), own.weight);
        }
        stripe = sum.rounded();
      }
      if (rows == Rows::uncast && own.marks & Term::kWhole) return stripe;
      total.add(stripe);
    }
    if (own.marks & Term::kEndsJob) return total.rounded();
  }
}

// Calls `store(stripe, job, start)` for each stripe of each sum, from `begin` to `end` of a row.
template <Rows rows, class Store>
__device__ __forceinline__ void sum_terms(const Worker& worker, Fp8Rows fp8_rows, const Term* first,
                                          const Term* last, int begin, int end, Store store) {
  StripeStream<rows> stream(worker, fp8_rows, first, last, begin, end);
  ROLLED for (int start = begin; start < end; start += kStripeBytes) {
    ROLLED for (const Term* term = first; term != last; ++term) {
      int job;
      const Stripe stripe = sum_stripe(stream, start, term, job);
      store(stripe, job, start);
    }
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
  const auto store_uncast = [&](const Stripe& stripe, int job, int start) {
    stripe.store(from_lane(sum.out, job) + start + own, end - start - own);
  };
  const auto store = [&](const Stripe& stripe, int job, int start) {
    if (casts)
      fp8_rows.store(stripe, from_lane(sum.out, job), start, end);
    else
      store_uncast(stripe, job, start);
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
    if (!kBlockScaled || cast != Cast::operands)
      sum_terms<Rows::uncast>(worker, fp8_rows, first, last, begin, end, store);
    else if (block.args.bias)
      sum_terms<Rows::fp8_and_bias>(worker, fp8_rows, first, last, begin, end, store_uncast);
    else
      sum_terms<Rows::fp8>(worker, fp8_rows, first, last, begin, end, store_uncast);
  }
  timer.await();
  __syncwarp();
}

}  // namespace hep
