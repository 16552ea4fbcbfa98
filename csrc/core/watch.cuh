// The one way to wait for another rank, and to tell the host what went wrong.
#pragma once

#include "core/ptx.cuh"

namespace hep {

// What a kernel was doing. backend/_tuned/_faults.py mirrors these enums and records.
enum class Step : u64 { greet, stage, rail, forward, deliver, rank_sum, node_sum, home_sum, drain };
enum class Fault : u64 { none, timeout, transport, skipped, overflow };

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
  u64* first_failure;  // Device memory: set once broken. Elects the thread that fills in the record.
  u64 timeout_ns;
  u64 call;

  // Polls `ready` until it holds. Returns false, never trapping, after the deadline or an abort.
  // Any set of threads may call it, each with a condition of its own.
  template <class Ready>
  __device__ __forceinline__ bool until(Step step, int peer, Ready ready) const {
    u64 began = 0;
    for (u32 polls = 1; !ready(); ++polls) {
      ptx::pause();
      if (polls % kPollsPerCheck != 0) continue;
      const u64 now = ptx::now_ns();
      if (began == 0) began = now;
      if (now - began < timeout_ns && !ptx::load_relaxed(&alarm->abort)) continue;
      fail(Fault::timeout, step, peer);
      return false;
    }
    return true;
  }

  // Breaks the executor. Only the first failure is recorded.
  __device__ __forceinline__ void fail(Fault fault, Step step, int peer, u64 detail = 0) const {
    if (atomicExch(first_failure, 1ull) == 0) record(alarm, fault, step, call, peer, detail);
  }

 private:
  // The abort word is across PCIe, so it is read only about once a millisecond.
  static constexpr u32 kPollsPerCheck = 1024;

  static __device__ __noinline__ void record(Alarm* alarm, Fault fault, Step step, u64 call,
                                             int peer, u64 detail) {
    alarm->fatal = {0, static_cast<u64>(step), call, static_cast<u64>(peer), detail, 0};
    ptx::store_release<Scope::sys>(&alarm->fatal.fault, static_cast<u64>(fault));
    ptx::store_release<Scope::sys>(&alarm->abort, 1);
  }
};

}  // namespace hep
