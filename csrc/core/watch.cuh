// The one way to wait for another rank, and to tell the host what went wrong.
#pragma once

#include "core/ptx.cuh"

namespace hep {

// What a kernel was doing. `STEPS` in backend/_tuned/_report.py names these.
enum class Step : u64 { greet, stage, rail, forward, deliver, rank_sum, node_sum, home_sum, drain };

// `Kind` in backend/_tuned/_report.py mirrors these.
enum class Fault : u64 { none, timeout, transport, bad_id, overflow, peer_input, peer_mismatch };

// Pinned host memory. The kernel writes `fault` last, and the host clears it.
struct FaultRecord {
  u64 fault, step, call, peer, detail, extra;
};

struct Alarm {
  u64 abort;  // Set by the host, or with `fatal`. Ends every wait, for good.
  FaultRecord fatal;
};

struct Watch {
  Alarm* alarm;
  u64* first_failure;  // Device memory: elects the one thread that fills in the record.
  u64 timeout_ns;
  u64 call;

  // Polls `ready` until it holds. Returns false, never trapping, after the deadline or an abort.
  // Any set of threads may call it, each with a condition of its own.
  template <class Ready>
  __device__ __forceinline__ bool until(Step step, int peer, Ready ready) const {
    u64 began = 0;
    for (u32 polls = 1; !ready(); ++polls) {
      ptx::pause();
      if (polls % kPollsPerCheck == 0 && expired(step, peer, began)) return false;
    }
    return true;
  }

  // Breaks the executor. Only the first failure is recorded.
  __device__ __noinline__ void fail(Fault fault, Step step, int peer, u64 detail = 0) const {
    if (atomicExch(first_failure, 1ull) != 0) return;
    alarm->fatal = {0, static_cast<u64>(step), call, static_cast<u64>(peer), detail, 0};
    ptx::store_release<Scope::sys>(&alarm->fatal.fault, static_cast<u64>(fault));
    ptx::store_relaxed(&alarm->abort, 1);
  }

 private:
  // The abort word is across PCIe, so it is read only about once a millisecond.
  static constexpr u32 kPollsPerCheck = 1024;

  __device__ __forceinline__ bool expired(Step step, int peer, u64& began) const {
    if (ptx::load_relaxed(&alarm->abort)) return true;
    const u64 now = ptx::now_ns();
    if (began == 0) began = now;
    if (now - began < timeout_ns) return false;
    fail(Fault::timeout, step, peer);
    return true;
  }
};

}  // namespace hep
