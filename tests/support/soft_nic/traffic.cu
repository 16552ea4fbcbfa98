// Streams of messages from one rank to the others, through a transport and the NIC, all checked.
// The first blocks' first warps are the streams' senders, then their receivers. The rest is the
// NIC.
#ifndef __CUDACC__
#define atomicMax_system atomicMax  // The emulator's atomics have no scopes.
#endif

#include HEP_TRANSPORT
#include "paced.cuh"

namespace responder {

constexpr int kMostStreams = 8;
constexpr Word kLongestMessage = 20 << 10, kStride = 25 << 10;

// `Outcome` in traffic.py reads the start of this.
struct Scoreboard {
  hep::AbortFlag abort_flag;
  Word wrong_words, messages, bytes;
  Word first_failure, finished;
  Word acknowledged[kMostStreams];
};

struct Traffic {
  Word sender, streams, rounds, queues, timeout_ns;
  // What all transports post alike: one put to a batch, 64-bit signals only, and no flush.
  Word simple;
  Word paced;
  const void* state;
  Scoreboard* board;
};

// Sources and targets lie at odd places, so that they cross key chunks at different points.
struct Stream {
  const Fabric& fabric;
  const Traffic& traffic;
  const hep::TimedWait& wait;
  Word number;

  __device__ int peer() const {
    const Word ranks = fabric.config.ranks;
    return (traffic.sender + 1 + number % (ranks - 1)) % ranks;
  }
  __device__ Word flag() const { return number * kStride + 8; }
  __device__ Word credit() const { return number * kStride + 24; }
  __device__ Word target() const { return number * kStride + 48; }
  __device__ Word source() const { return (kMostStreams + number) * kStride + 1008; }
  __device__ char* heap(Word rank) const { return fabric.arenas[rank] + kHeapOffset; }

  __device__ Word chance(Word round, Word draw) const {
    return mix(fabric.config.seed + number, round, draw);
  }

  // Every other message goes in so many small puts that they can fill a ring.
  __device__ bool crumbled(Word round) const { return chance(round, 0) % 2; }

  __device__ Word bytes(Word round) const {
    return 16 * (1 + chance(round, 1) % (crumbled(round) ? 200 : kLongestMessage / 16));
  }

  __device__ hep::Signal signal(Word round) const {
    return traffic.simple || chance(round, 3) % 2 ? hep::signal64(flag(), chance(round, 2))
                                                  : hep::signal32(flag(), chance(round, 2));
  }

  // Deals the message's next pieces to some of the lanes.
  __device__ hep::Put next_batch(Word round, Word& sent) const {
    hep::Put own;
    const Word lanes = traffic.simple ? 1 : chance(round, ~sent) % 3 ? chance(~round, sent) : ~0ull;
    for (int lane = 0; lane < hep::kWarpSize && sent < bytes(round); ++lane) {
      if (!(lanes >> lane & 1)) continue;
      const Word units =
          crumbled(round) ? 1 : 1 + chance(round, ~sent) % ((bytes(round) - sent) / 16);
      if (lane == hep::lane_id()) own = {target() + sent, source() + sent, 16 * units};
      sent += 16 * units;
    }
    return own;
  }

  __device__ Word content(Word round, Word i) const { return chance(round, 8 + i); }

  template <class Ready>
  __device__ bool await(Ready ready) const {
    const bool ok = hep::lane_id() != 0 || wait.until(hep::Step::receive, peer(), ready);
    __syncwarp();
    return __all_sync(hep::kAllLanes, ok);
  }

  __device__ bool await_acknowledgement(Word round) const {
    const Word* count = &traffic.board->acknowledged[number];
    return await([&] { return ptx::load_acquire<Scope::gpu>(count) > round; });
  }

  __device__ void fill(Word round, Word noise) const {
    Word* words = reinterpret_cast<Word*>(heap(traffic.sender) + source());
    for (Word i = hep::lane_id(); i < bytes(round) / 8; i += hep::kWarpSize)
      words[i] = content(round, i) ^ noise;
  }

  __device__ bool send(Word round) const {
    const int queue = number / (fabric.config.ranks - 1) % traffic.queues;
    const hep::Transport rail{heap(traffic.sender), traffic.state, queue};
    fill(round, 0);
    const bool gives = hep::lane_id() == round % hep::kWarpSize;
    const auto give_credit = [&] {
      return rail.credit(wait, gives ? peer() : hep::kNoPeer, credit(), chance(round, 4));
    };
    if (!traffic.simple && !give_credit()) return false;
    // The signal goes with the last batch, or after it.
    const bool alone = chance(round, 5) % 2;
    for (Word sent = 0; sent < bytes(round);) {
      const hep::Put put = next_batch(round, sent);
      const bool signals = sent == bytes(round) && !alone;
      if (!rail.post(wait, peer(), put, signals ? signal(round) : hep::Signal{})) return false;
    }
    if (alone && !rail.post(wait, peer(), {}, signal(round))) return false;
    // With no flush, only the credit's arrival shows that the NIC has served every slot.
    if (traffic.simple) return give_credit() && await_acknowledgement(round);
    // A signal must arrive with no call after it. A source must be free after a flush.
    if (round % 2 && !await_acknowledgement(round)) return false;
    if (!rail.flush(wait, peer())) return false;
    fill(round, ~0ull);
    return await_acknowledgement(round);
  }

  __device__ bool receive(Word round) const {
    const auto holds = [&](Word offset, Word value, Word mask) {
      const Word* word = reinterpret_cast<const Word*>(heap(peer()) + offset);
      return await([&] { return (ptx::load_acquire<Scope::sys>(word) & mask) == value; });
    };
    const hep::Signal landed = signal(round);
    if (!holds(flag(), landed.value, landed.width == hep::Signal::k32 ? ~0u : ~0ull)) return false;
    const Word* words = reinterpret_cast<const Word*>(heap(peer()) + target());
    Word wrong = 0;
    // From the end, which is what a signal that comes too early leaves behind.
    for (Word i = hep::lane_id(), count = bytes(round) / 8; i < count; i += hep::kWarpSize)
      wrong += words[count - 1 - i] != content(round, count - 1 - i);
    if (wrong) atomicAdd(&traffic.board->wrong_words, wrong);
    if (!holds(credit(), chance(round, 4), ~0ull)) return false;
    if (hep::lane_id() == 0) {
      atomicAdd(&traffic.board->messages, 1ull);
      atomicAdd(&traffic.board->bytes, bytes(round));
      ptx::store_release<Scope::gpu>(&traffic.board->acknowledged[number], round + 1);
    }
    return true;
  }
};

// The bounds are those of the library's kernels, which the transports must link into.
extern "C" __global__ void __launch_bounds__(512, 1)
    run(const __grid_constant__ Fabric fabric, const __grid_constant__ Traffic traffic) {
  Scoreboard& board = *traffic.board;
  const Word ends = 2 * traffic.streams;
  const auto finished = [&] {
#ifndef __CUDACC__
    emulator::progress();  // Or the emulator would leave the core to ranks that do not exist.
#endif
    return ptx::load_relaxed(&board.finished) == ends;
  };
  if (blockIdx.x >= ends && traffic.paced)
    return serve_paced(fabric, traffic.sender, blockDim.x / hep::kWarpSize, finished);
  if (blockIdx.x >= ends) return serve(fabric, blockIdx.x - ends, gridDim.x - ends, finished);
  if (hep::warp_id() > 0) return;

  const hep::TimedWait wait{&board.abort_flag, &board.first_failure, traffic.timeout_ns};
  const Stream stream{fabric, traffic, wait, blockIdx.x % traffic.streams};
  for (Word round = 0; round < traffic.rounds; ++round)
    if (!(blockIdx.x < traffic.streams ? stream.send(round) : stream.receive(round))) break;
  if (hep::lane_id() == 0) atomicAdd(&board.finished, 1ull);
}

}  // namespace responder
