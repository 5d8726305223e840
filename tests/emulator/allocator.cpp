// The memory of the emulated cards: the policy of c10/cuda/CUDACachingAllocator.cpp, over the host's pages.
// Pages that nothing writes to cost no RAM, so a card can be larger than the machine.
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace {

constexpr int64_t MIB = 1 << 20;
constexpr int64_t ADDRESS_SPACE = int64_t(1) << 38;  // of an expandable segment

int64_t round_up(int64_t size, int64_t grain) { return (size + grain - 1) / grain * grain; }

struct Block {
  int64_t size, segment;
  bool small, expandable, used = false;
};

// In the order of `STATISTICS` in runtime.py.
struct Statistics {
  int64_t allocated, allocated_peak, allocated_ever, reserved, reserved_peak, requested_ever, small_ever, large_ever;
};

struct Card {
  int64_t capacity = 80 * 1024 * MIB, allowed = INT64_MAX;
  bool expandable = false;
  Statistics stats{};
  std::map<int64_t, Block> blocks;                    // by address
  std::set<std::pair<int64_t, int64_t>> cached[2][2];  // size and address, by `expandable` and `small`
  std::map<int64_t, int64_t> pages;                   // address and size of an expandable segment's mapped pages
  int64_t next_address = 0;

  // Rising addresses make ties between blocks of one size come out the same in every run.
  int64_t reserve_addresses(int64_t size) {
    if (!next_address) next_address = (int64_t)mmap(nullptr, 64 * ADDRESS_SPACE, PROT_NONE, FLAGS, -1, 0);
    int64_t address = round_up(next_address, 20 * MIB);
    next_address = address + size + 1;
    TORCH_CHECK(mmap((void*)address, size, PROT_READ | PROT_WRITE, FLAGS | MAP_FIXED, -1, 0) != MAP_FAILED);
    return address;
  }
  static constexpr int FLAGS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

  auto& pool(const Block& block) { return cached[block.expandable][block.small]; }
  void cache(int64_t address, Block block) {
    block.used = false;
    blocks[address] = block;
    pool(block).insert({block.size, address});
  }
  Block uncache(int64_t address) {
    Block block = blocks.extract(address).mapped();
    pool(block).erase({block.size, address});
    return block;
  }

  bool has_room(int64_t size) { return stats.reserved + size <= std::min(capacity, allowed); }
  void note_reserved(int64_t size) { stats.reserved_peak = std::max(stats.reserved_peak, stats.reserved += size); }

  // Gives back the segments, or the pages of expandable ones, in which nothing is allocated.
  void release() {
    std::vector<int64_t> whole;
    for (auto& [address, block] : blocks) {
      if (block.used) continue;
      auto next = blocks.find(address + block.size);
      if (!block.expandable && address == block.segment && next == blocks.end()) whole.push_back(address);
      auto page = pages.lower_bound(address);
      while (page != pages.end() && page->first + page->second <= address + block.size) {
        note_reserved(-page->second);
        page = pages.erase(page);
      }
    }
    for (int64_t address : whole) {
      int64_t size = uncache(address).size;
      madvise((void*)address, size, MADV_DONTNEED);
      note_reserved(-size);
    }
  }

  int64_t fixed_block(int64_t size, bool small) {
    auto best = cached[0][small].lower_bound({size, 0});
    if (best != cached[0][small].end()) return best->second;
    int64_t segment = small ? 2 * MIB : size < 10 * MIB ? 20 * MIB : round_up(size, 2 * MIB);
    if (!has_room(segment)) release();
    if (!has_room(segment)) return 0;
    note_reserved(segment);
    int64_t address = reserve_addresses(segment);
    cache(address, {segment, address, small, false});
    return address;
  }

  std::vector<int64_t> missing_pages(int64_t address, int64_t size, int64_t page) {
    std::vector<int64_t> missing;
    for (int64_t at = address / page * page; at < address + size; at += page)
      if (!pages.count(at)) missing.push_back(at);
    return missing;
  }

  // The best fit that is mapped already, or else the lowest free addresses, which are then mapped.
  int64_t expandable_block(int64_t size, bool small) {
    auto& free = cached[1][small];
    if (free.empty()) {
      int64_t address = reserve_addresses(ADDRESS_SPACE);
      cache(address, {ADDRESS_SPACE, address, small, true});
    }
    int64_t page = small ? 2 * MIB : 20 * MIB, lowest = INT64_MAX;
    for (auto fit = free.lower_bound({size, 0}); fit != free.end(); ++fit) {
      if (missing_pages(fit->second, size, page).empty()) return fit->second;
      lowest = std::min(lowest, fit->second);
    }
    if (!has_room(missing_pages(lowest, size, page).size() * page)) release();
    auto missing = missing_pages(lowest, size, page);
    if (!has_room(missing.size() * page)) return 0;
    for (int64_t at : missing) note_reserved(pages[at] = page);
    return lowest;
  }

  int64_t allocate(int64_t requested) {
    int64_t size = round_up(requested, 512);
    bool small = size <= MIB;
    int64_t address = expandable ? expandable_block(size, small) : fixed_block(size, small);
    if (!address) return 0;
    Block block = uncache(address), rest = block;
    rest.size -= size;
    if (rest.size > (small || expandable ? 0 : MIB)) {
      cache(address + size, rest);
      block.size = size;
    }
    block.used = true;
    blocks[address] = block;
    stats.allocated_peak = std::max(stats.allocated_peak, stats.allocated += block.size);
    stats.allocated_ever += block.size;
    stats.requested_ever += requested;
    ++(small ? stats.small_ever : stats.large_ever);
    return address;
  }

  void free(int64_t address) {
    Block block = blocks.extract(address).mapped();
    stats.allocated -= block.size;
    auto mergeable = [&](auto other) {
      return other != blocks.end() && !other->second.used && other->second.segment == block.segment;
    };
    if (auto next = blocks.upper_bound(address); mergeable(next)) block.size += uncache(next->first).size;
    if (auto next = blocks.upper_bound(address); next != blocks.begin() && mergeable(std::prev(next))) {
      address = std::prev(next)->first;
      block.size += uncache(address).size;
    }
    cache(address, block);
  }
};

// Never destroyed, since tensors can outlive this library's statics.
Card* cards = new Card[2];
std::mutex& lock = *new std::mutex;

void tell_profiler(void* address, c10::DeviceIndex index, int64_t allocated_before) {
  const Statistics& stats = cards[index].stats;
  c10::reportMemoryUsageToProfiler(address, stats.allocated - allocated_before, stats.allocated, stats.reserved,
                                   c10::Device(c10::kCUDA, index));
}

template <int index>
void free_on(void* address) {
  std::lock_guard guard(lock);
  int64_t before = cards[index].stats.allocated;
  cards[index].free((int64_t)address);
  tell_profiler(address, index, before);
}

struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    c10::Device device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
    if (!size) return {nullptr, device};
    std::lock_guard guard(lock);
    Card& card = cards[device.index()];
    int64_t before = card.stats.allocated;
    void* address = (void*)card.allocate(size);
    TORCH_CHECK_WITH(OutOfMemoryError, address, "CUDA out of memory. Tried to allocate ", size / MIB, " MiB, with ",
                     card.stats.allocated / MIB, " allocated and ", card.stats.reserved / MIB, " reserved.");
    tell_profiler(address, device.index(), before);
    return {address, address, device.index() ? free_on<1> : free_on<0>, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

const bool registered = (c10::SetAllocator(c10::kCUDA, new CardAllocator), true);

}  // namespace

extern "C" {
Statistics* card_statistics(int64_t index) { return &cards[index].stats; }

void configure_card(int64_t index, int64_t capacity, int64_t allowed, int64_t expandable) {
  cards[index].capacity = capacity;
  cards[index].allowed = allowed;
  cards[index].expandable = expandable;
}

void empty_cache() {
  std::lock_guard guard(lock);
  for (int index : {0, 1}) cards[index].release();
}
}
