// Pinned host memory. While a copy is in flight its pages are protected, so that any code on the CPU that touches them
// is caught, Inductor's C++ kernels included.
#include <c10/core/Allocator.h>
#include <signal.h>
#include <sys/mman.h>

#include <bit>
#include <map>
#include <mutex>

namespace {

auto& buffers = *new std::map<const char*, size_t>;
auto& lock = *new std::recursive_mutex;
int64_t touches = 0;
struct sigaction outer_handler;

auto buffer_at(const void* address) {
  auto buffer = buffers.upper_bound((const char*)address);
  if (buffer == buffers.begin()) return buffers.end();
  --buffer;
  return address < buffer->first + buffer->second ? buffer : buffers.end();
}

void on_fault(int, siginfo_t* fault, void*) {
  auto buffer = buffer_at(fault->si_addr);
  if (buffer == buffers.end()) {
    sigaction(SIGSEGV, &outer_handler, nullptr);  // a real crash, which repeats under that handler
    return;
  }
  ++touches;
  mprotect((void*)buffer->first, buffer->second, PROT_READ | PROT_WRITE);
}

void release(void* address) {
  std::lock_guard guard(lock);
  munmap(address, buffers.extract((const char*)address).mapped());
}

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, c10::kCPU};
    size = std::bit_ceil(size);  // as torch's own allocator of pinned memory does
    void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    std::lock_guard guard(lock);
    buffers[(const char*)address] = size;
    return {address, address, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* address) {
  std::lock_guard guard(lock);
  return buffer_at(address) != buffers.end();
}

extern "C" {
void protect_pinned(int64_t address, int64_t protection) {
  struct sigaction handler {}, previous;
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &previous);
  if (previous.sa_sigaction != on_fault) outer_handler = previous;
  std::lock_guard guard(lock);
  auto buffer = buffer_at((void*)address);
  mprotect((void*)buffer->first, buffer->second, protection);
}

void register_pinned(int64_t address, int64_t size) {
  std::lock_guard guard(lock);
  buffers[(const char*)address] = size;
}

void unregister_pinned(int64_t address) {
  std::lock_guard guard(lock);
  buffers.erase((const char*)address);
}

int64_t pinned_bytes() {
  std::lock_guard guard(lock);
  int64_t total = 0;
  for (auto& [address, size] : buffers) total += size;
  return total;
}

int64_t take_pinned_touches() { return std::exchange(touches, 0); }
}
