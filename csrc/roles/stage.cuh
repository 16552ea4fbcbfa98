// Staging: a source's row, cast if asked, and its note go to where peers will read them.
#pragma once

#include "core/cast.cuh"
#include "core/crew.cuh"

namespace hep {

// Where a note's scales begin, in words. They end with it.
__device__ __forceinline__ int scales_in_note(const Block& block) {
  return block.call.note_pitch / 4 - block.call.scale_words;
}

// Copies a token's weights, and scales that the caller made, to its note.
__device__ __forceinline__ void stage_note(const Block& block, i64 token, u32* note) {
  const Call& call = block.call;
  if (call.weights) {
    ROLLED for (int slot = lane_id(); slot < block.world.top_k; slot += kWarpSize) {
      note[slot] = __float_as_uint(call.weights[token * block.world.top_k + slot]);
    }
  }
  if (call.scales) {
    ROLLED for (int word = lane_id(); word < call.scale_words; word += kWarpSize) {
      note[scales_in_note(block) + word] =
          call.scales[token * call.scale_row_stride + word * call.scale_column_stride];
    }
  }
}

// Starts to store `span` of a token in a slot.
__device__ __forceinline__ void stage_token(const Block& block, Worker& worker, i64 token,
                                            Span span, Slot slot) {
  const Call& call = block.call;
  const bool casts = call.fp8 & kCast;
  const int item_bytes = casts ? kItemBytes : call.item_bytes;
  u32* note = reinterpret_cast<u32*>(slot.note);
  const auto store = [&](int offset, int bytes) {
    if (casts) {
      offset /= kItemBytes;
      cast_slot(worker.tile(0), bytes / kItemBytes, call.fp8 & kRoundScale,
                note + scales_in_note(block) + offset / kScaleGroup);
      bytes = round_up(bytes / kItemBytes, 16);
    }
    worker.store(0, slot.row + offset, bytes, kAgain);
  };
  worker.load(call.x + token * call.x_stride, span.begin * item_bytes, span.end * item_bytes, kOnce,
              store, [&] {
                if (span.begin == 0) stage_note(block, token, note);
              });
}

// Puts a token in the outbox. A row in a zero-copy buffer is read where it is.
__device__ __forceinline__ void stage_in_outbox(const Block& block, Worker& worker, int token) {
  const World& world = block.world;
  stage_token(block, worker, token, block.call.lends ? Span{0, 0} : whole_row(block),
              Area{world.outbox, world.outbox_notes}.slot(block.call, world.region, token));
}

// Stages the channel's first tokens, while the host allocates the output.
__device__ __forceinline__ void stage_lead(const Block& block) {
  if (own_warp() >= kWorkers) return;
  Worker worker(own_warp());
  const int end = min(block.call.lead, block.tokens_in(blockIdx.x));
  ROLLED for (int index = own_warp(); index < end; index += kWorkers) {
    stage_in_outbox(block, worker, block.first_token(blockIdx.x) + index);
  }
  worker.settle();
}

// The outbox holds a whole call, so this role never waits for room. It stays within `stage_ahead`
// tokens of this rank's own delivery, so that peers find the rows still in this GPU's L2 cache.
__device__ __forceinline__ bool stage(const Block& block, Duty duty) {
  Worker worker(duty.worker());
  KnownMarks deliveries;
  const int first = block.first_token(duty.channel()), tokens = block.tokens_in(duty.channel());
  for (int index; (index = block.call.lead + draw(block, duty.team())) < tokens;) {
    reach(block, block.position(index));
    const int delivered = index - block.world.stage_ahead;
    if (delivered >= 0 && !deliveries.await(block, Step::stage, Role::deliver, duty.channel(),
                                            block.local(), block.position(delivered)))
      return false;
    stage_in_outbox(block, worker, first + index);
    worker.settle();
  }
  return true;
}

}  // namespace hep
