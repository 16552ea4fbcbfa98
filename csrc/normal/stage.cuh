// Staging: a source's row, cast if asked, and its metadata go to where peers will read them.
#pragma once

#include "common/block_cast.cuh"
#include "common/progress.cuh"
#include "normal/scales.cuh"

namespace hep {

// Copies the weights of `count` tokens, and scales that the caller made, to their metadata.
__device__ __forceinline__ void stage_metadata(const Block& block, i64 first_token, int count,
                                               u32* metadata) {
  constexpr int kInFlight = 4;
  const KernelArgs& args = block.args;
  const u32 weights = args.weights ? block.comm.top_k : 0;
  const u32 words = weights + (args.scales ? args.scale_words : 0), cells = count * words;
  ROLLED for (u32 first = lane_id(); first < cells; first += kInFlight * kWarpSize) {
    u32 held[kInFlight], places[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const u32 cell = first + step * kWarpSize;
      if (cell >= cells) break;
      const u32 job = cell / words, word = cell - job * words, scale = word - weights;
      const i64 token = first_token + job;
      held[step] =
          *(word < weights
                ? reinterpret_cast<const u32*>(args.weights) + token * weights + word
                : args.scales + token * args.scale_row_stride + scale * args.scale_column_stride);
      places[step] = job * (args.metadata_pitch / 4) +
                     (word < weights ? word : scales_in_metadata(block) + scale);
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step)
      if (first + step * kWarpSize < cells) metadata[places[step]] = held[step];
  }
}

// Of a row's first `items`, as the caller has them.
__device__ __forceinline__ int given_bytes(const KernelArgs& args, int items) {
  return args.fp8 & kCast ? items * kItemBytes : wire_bytes(args, items);
}

// Casts a row's `items` from `first` on, which lie in `slot`. `scales` are the whole row's.
__device__ __forceinline__ void cast_items(const KernelArgs& args, char* slot, u32 first, int items,
                                           u32* scales) {
  u8* bytes = reinterpret_cast<u8*>(scales);
  if constexpr (!kBlockScaled)
    cast_slot(slot, items, args.fp8 & kRoundScale, scales + first / kScaleGroup);
  else if (is_nvfp4(args))
    cast_blocks(Nvfp4(*args.global_scale), slot, items, bytes + first / kNvfp4Block);
  else
    cast_blocks(Mxfp8(), slot, items, bytes + first / kMxfp8Block);
}

// What a row takes of a worker's share. A cast fills up its last group.
__device__ __forceinline__ int staged_stride(int bytes) {
  return round_up(max(bytes, 1), kScaleGroup * kItemBytes);
}

// Starts to store `span` of `count` tokens, in the slots from `first` on. Their rows must fit the
// worker's share together, unless there is only one.
__device__ __forceinline__ void stage_tokens(const Block& block, Worker& worker, i64 first_token,
                                             int count, Span span, Slot first) {
  static_assert(kSlotBytes % (kScaleGroup * kItemBytes) == 0);
  const KernelArgs& args = block.args;
  const bool casts = args.fp8 & kCast;
  const int begin = given_bytes(args, span.begin), end = given_bytes(args, span.end);
  char* given = const_cast<char*>(args.x) + (first_token + own_job(count)) * args.x_stride;
  ROLLED for (int offset = begin;;) {
    const int bytes = min(kSlotBytes, end - offset), stride = staged_stride(bytes);
    worker.reclaim();
    const int requested =
        worker.fetch_batch(count, stride, {given + offset, nullptr}, bytes, 0, kOnce);
    if (offset == 0) stage_metadata(block, first_token, count, at<u32>(first.metadata, 0));
    worker.await(requested);
    ROLLED for (int job = 0; job < count && bytes; ++job) {
      int to = offset, size = bytes;
      if (casts) {
        to = wire_bytes(args, offset / kItemBytes);
        size = round_up(wire_bytes(args, bytes / kItemBytes), 16);
        u32* scales =
            at<u32>(first.metadata, job * args.metadata_pitch) + scales_in_metadata(block);
        cast_items(args, worker.at(job * stride), offset / kItemBytes, bytes / kItemBytes, scales);
      }
      worker.hand_to_tma();
      worker.store(first.row + job * args.pitch + to, job * stride, size, kAgain);
    }
    worker.commit();
    if ((offset += kSlotBytes) >= end) return;
  }
}

// What must go to the send buffer. A row in a zero-copy buffer is read where it is.
__device__ __forceinline__ Span staged_span(const Block& block) {
  return block.args.zero_copy ? Span{0, 0} : whole_row(block);
}

__device__ __forceinline__ void stage_in_send_buffer(const Block& block, Worker& worker, int token,
                                                     int count) {
  const DevComm& comm = block.comm;
  stage_tokens(block, worker, token, count, staged_span(block),
               Area{comm.send_buffer, comm.send_metadata}.slot(block.args, comm.region, token));
}

// Stages the channel's first tokens, while the host allocates the output.
__device__ __forceinline__ void prestage(const Block& block) {
  if (own_warp() >= kWorkers) return;
  Worker worker(own_warp());
  const int end = min(block.args.prestaged, block.tokens_in(blockIdx.x));
  ROLLED for (int index = own_warp(); index < end; index += kWorkers) {
    stage_in_send_buffer(block, worker, block.first_token(blockIdx.x) + index, 1);
  }
  worker.settle();
}

// The send buffer holds a whole call, so this role never waits for room. On one node it stays
// within `stage_ahead` tokens of this rank's own receiving, so that peers find the rows still in
// this GPU's L2 cache. Across nodes that would keep the rails' rings from filling, so the plan
// lifts it.
__device__ __forceinline__ bool stage(const Block& block, WarpRole warp, int warps) {
  Worker worker(warp.worker());
  const int first = block.first_token(warp.channel()), tokens = block.tokens_in(warp.channel());
  const int stride = staged_stride(given_bytes(block.args, staged_span(block).end));
  const int batch = batch_size(kSlotBytes / stride, tokens, warps);
  for (int index; (index = block.args.prestaged + next_job(block, warp.group(), batch)) < tokens;) {
    advance(block, block.position(index));
    const int received = index - block.comm.stage_ahead;
    if (received >= 0 && !await_tagged(block, Step::stage,
                                       progress_of(block, Role::receive, warp.channel(),
                                                   block.local(), block.position(received))))
      return false;
    stage_in_send_buffer(block, worker, first + index, min(batch, tokens - index));
    worker.settle();
  }
  return true;
}

}  // namespace hep
