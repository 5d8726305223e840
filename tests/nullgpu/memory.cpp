// The card's memory and pinned memory. Both are pages of the host that nothing touches, so large sizes cost nothing.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "card.h"

namespace {

// Smaller copies are real, so that seeds, sizes and constants survive a trip to the card.
constexpr size_t MOST_COPIED = 256 << 10;

struct Block {
  size_t size;
  Memory memory;
};

// These are never destroyed, since torch frees memory while the process exits.
auto& blocks = *new std::map<const char*, Block>;
auto& lock = *new std::mutex;
thread_local cudaError_t last_error = cudaSuccess;

std::atomic<int64_t>& used(Memory memory) {
  return memory == Memory::device ? null_counters.device_bytes : null_counters.pinned_bytes;
}

cudaError_t add(const void* address, size_t size, Memory memory) {
  std::lock_guard guard(lock);
  int64_t limit = memory == Memory::device ? null_card.capacity : null_card.most_pinned;
  if (address == MAP_FAILED || used(memory) + int64_t(size) > limit) return last_error = cudaErrorMemoryAllocation;
  if (!blocks.emplace(static_cast<const char*>(address), Block{size, memory}).second)
    return last_error = cudaErrorHostMemoryAlreadyRegistered;
  used(memory) += size;
  return cudaSuccess;
}

size_t remove(const void* address) {
  std::lock_guard guard(lock);
  auto found = blocks.extract(static_cast<const char*>(address));
  if (!found) return 0;
  used(found.mapped().memory) -= found.mapped().size;
  return found.mapped().size;
}

cudaError_t allocate(void** result, size_t size, Memory memory) {
  *result = nullptr;
  if (!size) return cudaSuccess;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  cudaError_t error = add(address, size, memory);
  if (error == cudaSuccess)
    *result = address;
  else if (address != MAP_FAILED)
    munmap(address, size);
  return error;
}

cudaError_t release(void* address) {
  if (size_t size = remove(address)) munmap(address, size);
  return cudaSuccess;
}

}  // namespace

Memory memory_at(const void* address) {
  std::lock_guard guard(lock);
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return Memory::pageable;
  auto& [start, block] = *--after;
  return address < start + block.size ? block.memory : Memory::pageable;
}

// As on a real card, a failure is reported again by the next check of a launch, unless something has asked for it.
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaMalloc(void** result, size_t size) { return allocate(result, size, Memory::device); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaHostAlloc(void** result, size_t size, unsigned) { return allocate(result, size, Memory::pinned); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaHostRegister(void* address, size_t size, unsigned) { return add(address, size, Memory::pinned); }

cudaError_t cudaHostUnregister(void* address) {
  return remove(address) ? cudaSuccess : last_error = cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = null_card.capacity;
  *free = null_card.capacity - null_counters.device_bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const cudaMemoryType types[] = {cudaMemoryTypeDevice, cudaMemoryTypeHost, cudaMemoryTypeUnregistered};
  *attributes = {};
  attributes->type = types[int(memory_at(address))];
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  ++null_counters.launches;
  if (size <= MOST_COPIED) std::memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  ++null_counters.waits;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  ++null_counters.launches;
  if (size <= MOST_COPIED) std::memset(to, value, size);
  return cudaSuccess;
}
