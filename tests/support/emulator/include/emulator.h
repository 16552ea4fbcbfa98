// What the emulator's runtime offers to the kernels that it runs.
#pragma once

namespace emulator {

using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
  u32 x, y, z;
};

struct Place {
  Index thread, block, block_size, grid_size;
  char* shared;
  u32 shared_bytes;
};

// The CUDA thread that is running on this OS thread, if any.
extern __thread const Place* place __attribute__((tls_model("initial-exec")));

// Names the CUDA thread, prints its stack and aborts.
[[noreturn]] void die(const char* format, ...) __attribute__((format(printf, 1, 2)));

// ---- Scheduling

void poll();      // Lets the other threads run.
void progress();  // Notes a write that another thread may be polling for.
u64 random();
u64 now_ns();

// ---- Collectives

struct Meeting {
  u64 values[32];
  u32 present;  // Lanes that have not exited.
  u32 votes;    // Lanes whose value is not zero.
};

// Waits for the warp's other lanes. The result is valid until this lane's next meeting.
const Meeting& meet(const char* kind, u32 mask, u64 value);
u32 match(const Meeting&, u64 value);

struct Tally {
  u32 present, votes;
};

Tally meet_block(const char* kind, bool vote);

// ---- Bulk copies

u32 shared_offset(const void* pointer, u32 bytes, u32 alignment, const char* user);
void barrier_init(u64* barrier);
void barrier_expect(u64* barrier, u32 bytes);
bool barrier_test(u64* barrier, u32 parity);
void bulk_load(void* shared, const void* global, u32 bytes, u64* barrier);
void bulk_store(void* global, const void* shared, u32 bytes);
void bulk_commit();
void bulk_wait_read();
void bulk_wait_written();

// ---- A thread's own loads of 16 bytes

void async_load(void* shared, const void* global);
void async_commit();
void async_wait(u32 pending);

}  // namespace emulator
