// What the null GPU's parts share. Python reads and writes these structs, so __init__.py lists the same fields.
#pragma once
#include <atomic>
#include <cstdint>

struct Card {
  char name[64];
  int64_t capacity, major, minor, processors, threads_per_processor, shared_bytes, l2_bytes;
  int64_t most_pinned;  // A request that would pin more than this in all fails.
};

struct Counters {
  std::atomic<int64_t> launches, waits, device_bytes, pinned_bytes;
};

extern "C" Card null_card;
extern "C" Counters null_counters;

// CUDA's runtime and its driver number a device's attributes alike.
int attribute_of_card(int attribute);

enum class Memory { device, pinned, pageable };
Memory memory_at(const void* address);

// The caller of a library only compares handles, and passes them back.
template <class Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last{0x1000};
  return reinterpret_cast<Handle>(last += 16);
}
