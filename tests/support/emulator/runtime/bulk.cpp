// Asynchronous copies and their barriers. Every copy happens as late as the hardware may do it.
#include <stdint.h>
#include <string.h>

#include "state.h"

namespace emulator {
namespace {

constexpr uint16_t kInitialised = 0xba77;
constexpr u32 kMaxExpectedBytes = (1 << 20) - 1;
constexpr int kPoison = 0xff;  // NaN in every float format, and -1 as an id.

struct Barrier {
  uint16_t mark;
  uint8_t phase;
  bool arrived;
  int32_t owed_bytes;
};

Barrier& checked(u64* word, const char* user) {
  shared_offset(word, 8, 8, user);
  Barrier& barrier = *reinterpret_cast<Barrier*>(word);
  if (barrier.mark != kInitialised) die("%s on a barrier that is not initialised", user);
  return barrier;
}

void advance_if_complete(Barrier& barrier) {
  if (!barrier.arrived || barrier.owed_bytes != 0) return;
  barrier.phase ^= 1;
  barrier.arrived = false;
}

void check_copy(const void* shared, const void* global, u32 bytes, const char* user) {
  if (bytes == 0 || bytes % 16) die("%s of %u bytes: not a positive multiple of 16", user, bytes);
  if (reinterpret_cast<uintptr_t>(global) % 16)
    die("%s: the global address %p is not a multiple of 16", user, global);
  shared_offset(shared, bytes, 16, user);
  // A wild address faults here, where the stack shows who made it, not when the copy lands.
  const auto* ends = static_cast<const volatile char*>(global);
  (void)ends[0], (void)ends[bytes - 1];
  progress();
}

}  // namespace

u32 shared_offset(const void* pointer, u32 bytes, u32 alignment, const char* user) {
  const long offset = static_cast<const char*>(pointer) - place->shared;
  if (offset < 0 || offset + bytes > place->shared_bytes)
    die("%s: %u bytes at offset %ld are outside the %u bytes of shared memory", user, bytes, offset,
        place->shared_bytes);
  if (offset & (alignment - 1))
    die("%s: the shared offset %ld is not a multiple of %u", user, offset, alignment);
  return offset;
}

void barrier_init(u64* word) {
  shared_offset(word, 8, 8, "barrier_init");
  if (!self().home->loads[word].empty()) die("barrier_init while loads are in flight");
  *reinterpret_cast<Barrier*>(word) = {kInitialised, 0, false, 0};
}

void barrier_expect(u64* word, u32 bytes) {
  Barrier& barrier = checked(word, "barrier_expect");
  if (barrier.arrived) die("barrier_expect, but nobody has seen the previous phase complete");
  if (bytes > kMaxExpectedBytes) die("barrier_expect of %u bytes, which is over 2^20 - 1", bytes);
  barrier.arrived = true;
  barrier.owed_bytes += bytes;
  advance_if_complete(barrier);
  progress();
}

bool barrier_test(u64* word, u32 parity) {
  if (parity > 1) die("barrier_test with the parity %u, which is neither 0 nor 1", parity);
  Barrier& barrier = checked(word, "barrier_test");
  if (barrier.phase != parity) return true;
  if (std::vector<Load>& loads = self().home->loads[word]; barrier.arrived && !loads.empty()) {
    progress();
    // A lane that tests only once must cope with "not yet", and other warps get to run meanwhile.
    if (random() % 2) {
      poll();
      return false;
    }
    for (; !loads.empty(); loads.pop_back()) {
      memcpy(loads.back().to, loads.back().from, loads.back().bytes);
      barrier.owed_bytes -= loads.back().bytes;
    }
    if (barrier.owed_bytes < 0) die("%d more bytes landed than were expected", -barrier.owed_bytes);
    advance_if_complete(barrier);
    if (barrier.phase != parity) return true;
  }
  poll();
  return false;
}

void bulk_load(void* shared, const void* global, u32 bytes, u64* barrier) {
  check_copy(shared, global, bytes, "bulk_load");
  checked(barrier, "bulk_load");
  memset(shared, kPoison, bytes);
  self().home->loads[barrier].push_back({shared, global, bytes});
}

void bulk_store(void* global, const void* shared, u32 bytes) {
  check_copy(shared, global, bytes, "bulk_store");
  self().stores.push_back({global, static_cast<const char*>(shared), bytes, {}});
}

void bulk_commit() { self().committed = self().stores.size(); }

void bulk_wait_read() {
  for (Thread& thread = self(); thread.read < thread.committed; ++thread.read) {
    Store& store = thread.stores[thread.read];
    store.data.assign(store.from, store.from + store.bytes);
  }
}

void bulk_wait_written() {
  bulk_wait_read();
  land_stores(self(), self().committed);
  progress();
}

void async_load(void* shared, const void* global) {
  check_copy(shared, global, 16, "async_load");
  memset(shared, kPoison, 16);
  self().loads.push_back({{shared, global, 16}, self().closed_groups});
}

void async_commit() { ++self().closed_groups; }

void async_wait(u32 pending) {
  Thread& thread = self();
  auto load = thread.loads.begin();
  for (; load != thread.loads.end() && thread.closed_groups - load->second > pending; ++load)
    memcpy(load->first.to, load->first.from, load->first.bytes);
  thread.loads.erase(thread.loads.begin(), load);
}

// Newest first: nothing orders one bulk store after another.
void land_stores(Thread& thread, size_t count) {
  std::vector<Store>& stores = thread.stores;
  for (size_t i = count; i-- > 0;) memcpy(stores[i].to, stores[i].data.data(), stores[i].bytes);
  stores.erase(stores.begin(), stores.begin() + count);
  thread.read = thread.committed = 0;
}

}  // namespace emulator
