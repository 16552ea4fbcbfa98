// Staging: a source's row, cast if asked, and its note go to where peers will read them.
#pragma once

#include "core/cast.cuh"
#include "core/crew.cuh"

namespace hep {

// Where a note's scales begin, in words. They end with it.
__device__ __forceinline__ int scales_in_note(const Block& block) {
  return block.call.note_pitch / 4 - block.call.scale_words;
}

// Copies a token's weights, and scales that the caller made, to the note of every target.
template <class NoteOf>
__device__ __forceinline__ void stage_note(const Block& block, int targets, i64 token,
                                           NoteOf note_of) {
  const Call& call = block.call;
  const auto spread = [&](int word, u32 value) {
    ROLLED for (int target = 0; target < targets; ++target) { note_of(target)[word] = value; }
  };
  if (call.weights) {
    ROLLED for (int slot = lane_id(); slot < block.world.top_k; slot += kWarpSize) {
      spread(slot, __float_as_uint(call.weights[token * block.world.top_k + slot]));
    }
  }
  if (call.scales) {
    ROLLED for (int word = lane_id(); word < call.scale_words; word += kWarpSize) {
      spread(scales_in_note(block) + word,
             call.scales[token * call.scale_row_stride + word * call.scale_column_stride]);
    }
  }
}

// Sends `span` of a token to every row of the worker's list. `note_of(target)` is that row's note.
template <class NoteOf>
__device__ __forceinline__ void stage_token(const Block& block, Worker& worker, i64 token,
                                            Span span, NoteOf note_of) {
  const Call& call = block.call;
  const char* row = call.x + token * call.x_stride;
  if (call.fp8 & kCast) {
    worker.load(
        row, span.begin * kItemBytes, span.end * kItemBytes, kOnce, [&](int offset, int bytes) {
          const int first = offset / kItemBytes, items = bytes / kItemBytes;
          const SlotScales scales = cast_slot(worker.tile(0), items, call.fp8 & kRoundScale);
          worker.scatter(first, round_up(items, 16), kAgain);
          ROLLED for (int target = 0; target < worker.count; ++target) {
            scales.store(note_of(target) + scales_in_note(block) + first / kScaleGroup,
                         ceil_div(items, kScaleGroup));
          }
        });
  } else {
    worker.broadcast(row, span, call.item_bytes, kOnce, kAgain);
  }
  if (span.begin == 0) stage_note(block, worker.count, token, note_of);
}

// Puts a token in the outbox. A row in a zero-copy buffer is read where it is.
__device__ __forceinline__ void stage_in_outbox(const Block& block, Worker& worker, int token) {
  const World& world = block.world;
  const Area outbox{world.outbox, world.outbox_notes};
  worker.clear();
  worker.append(lane_id() == 0, world.region + outbox.row(block.call, token), 0);
  stage_token(block, worker, token, block.call.lends ? Span{0, 0} : whole_row(block),
              [&](int) { return at<u32>(world.region, outbox.note(block.call, token)); });
}

// Stages the channel's first tokens, while the host allocates the output.
__device__ __forceinline__ void stage_lead(const Block& block) {
  if (warp_id() >= kWorkers) return;
  Worker worker(warp_id());
  const int end = min(block.call.lead, block.tokens_in(blockIdx.x));
  ROLLED for (int index = warp_id(); index < end; index += kWorkers) {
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
