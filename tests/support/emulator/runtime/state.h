// The state of a launch, which the runtime's parts share.
#pragma once

#include <unordered_map>
#include <vector>

#include "emulator.h"

namespace emulator {

struct Load {
  void* to;
  const void* from;
  u32 bytes;
};

struct Store {
  void* to;
  const char* from;
  u32 bytes;
  std::vector<char> data;  // Empty until the source has been read.
};

struct Warp;
struct Block;

struct Thread : Place {
  Warp* warp;
  Block* home;
  void* stack_pointer;
  // The first `read` have read their source, and the first `committed` are in closed groups.
  std::vector<Store> stores;
  size_t read, committed;
  // Its own loads, oldest first, each with the number of its group.
  std::vector<std::pair<Load, u32>> loads;
  u32 closed_groups;
};

// Sets of lanes are bit masks.
struct Warp {
  Thread* lanes;
  u32 alive, runnable, polling, arrived;
  const char* kind;
  // Two, as a lane may reach the next meeting before the others have read this one.
  Meeting meetings[2];
  u32 meeting_count, meetings_since_poll;
};

struct Block {
  Warp* warps;
  u32 warp_count, alive;
  const char* kind;
  Tally arriving, last;
  std::unordered_map<u64*, std::vector<Load>> loads;  // By barrier.
};

inline Thread& self() { return *static_cast<Thread*>(const_cast<Place*>(place)); }

void land_stores(Thread&, size_t count);
void report_faults();

}  // namespace emulator
