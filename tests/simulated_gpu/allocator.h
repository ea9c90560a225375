// The policy of torch's caching allocators (c10/cuda/CUDACachingAllocator.cpp, and the pinned one)
// at their default settings and on one stream, over host memory.
#include <c10/util/Exception.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

// card.py has the same fields, and says what they mean.
struct Memory {
  int64_t total, used, peak, reserved, peak_reserved, pinned, ever_pinned;
  int64_t poison, allocations, capture_pool, gpus;
};
extern "C" {
Memory sim_memory;
}

constexpr int64_t MB = 1 << 20;
constexpr int64_t PINNED = -1, ORDINARY = 0;  // pools; those of graphs count from 1

struct Block {
  int64_t size, segment, pool;
  bool is_small;
  int64_t allocation = 0;  // its number while it is in use
};
using Fit = std::tuple<int64_t, bool, int64_t, int64_t>;  // pool, is small, size, address

// These are never destroyed, since tensors may outlive them at exit.
static auto& lock = *new std::recursive_mutex;
static auto& blocks = *new std::map<int64_t, Block>;  // by address
static auto& cached = *new std::set<Fit>;
static auto& graphs = *new std::map<int64_t, int>;  // how many use each pool

static int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

static Fit fit_of(int64_t address) {
  auto& block = blocks.at(address);
  return {block.pool, block.is_small, block.size, address};
}

static void poison(int64_t address, int64_t size) {
  if (sim_memory.poison) memset((void*)address, 0xff, size);  // NaN, or -1
}

static bool is_same_segment(int64_t address, int64_t other) {
  return blocks.count(other) && blocks.at(other).segment == blocks.at(address).segment;
}

// Gives back each segment that is wholly free, unless a graph still has its pool.
extern "C" void sim_empty_cache(bool pinned) {
  std::lock_guard held(lock);
  for (auto [pool, is_small, size, address] : std::set(cached)) {
    bool is_whole = blocks.at(address).segment == address;
    is_whole = is_whole && !is_same_segment(address, address + size);
    if (!is_whole || (pool == PINNED) != pinned || graphs[pool]) continue;
    cached.erase(fit_of(address));
    blocks.erase(address);
    munmap((void*)address, size);
    (pinned ? sim_memory.pinned : sim_memory.reserved) -= size;
  }
}

// Addresses only grow, so that none comes back by luck. Untouched pages cost nothing.
static int64_t new_segment(int64_t size, int64_t pool, bool is_small) {
  static int64_t next = int64_t(1) << 44;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap((void*)next, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "the host cannot map ", size, " bytes for the simulated GPU");
  next += round_up(size, 2 * MB);
  blocks[(int64_t)start] = {size, (int64_t)start, pool, is_small};
  return (int64_t)start;
}

static int64_t reserve(int64_t wanted, int64_t pool, bool is_small) {
  int64_t size = is_small ? 2 * MB : wanted < 10 * MB ? 20 * MB : round_up(wanted, 2 * MB);
  auto fits = [&] { return sim_memory.reserved + size <= sim_memory.total; };
  if (!fits() && pool == ORDINARY) sim_empty_cache(false);  // a capture may free nothing
  TORCH_CHECK_WITH(OutOfMemoryError, fits(), "CUDA out of memory. Tried to allocate ", size,
                   " bytes, with ", sim_memory.used, " allocated and ", sim_memory.reserved,
                   " reserved of ", sim_memory.total);
  sim_memory.reserved += size;
  sim_memory.peak_reserved = std::max(sim_memory.peak_reserved, sim_memory.reserved);
  return new_segment(size, pool, is_small);
}

// The smallest cached block of `least` to `most` bytes, the lowest among equals; or 0.
static int64_t take_cached(int64_t pool, bool is_small, int64_t least, int64_t most) {
  auto best = cached.lower_bound({pool, is_small, least, 0});
  if (best == cached.end() || *best > Fit{pool, is_small, most, INT64_MAX}) return 0;
  return std::get<3>(cached.extract(best).value());
}

static void* hand_out(int64_t address, int64_t size) {
  blocks.at(address).allocation = ++sim_memory.allocations;
  poison(address, size);
  return (void*)address;
}

static void* allocate_on_card(int64_t size) {
  std::lock_guard held(lock);
  size = round_up(size, 512);
  int64_t pool = sim_memory.capture_pool;
  bool is_small = size <= MB;
  int64_t address = take_cached(pool, is_small, size, INT64_MAX);
  if (!address) address = reserve(size, pool, is_small);
  auto& block = blocks.at(address);
  int64_t rest = block.size - size;
  if (is_small ? rest >= 512 : rest > MB) {
    block.size = size;
    blocks[address + size] = {rest, block.segment, pool, is_small};
    cached.insert(fit_of(address + size));
  }
  sim_memory.used += block.size;
  sim_memory.peak = std::max(sim_memory.peak, sim_memory.used);
  return hand_out(address, size);
}

static void* allocate_pinned(int64_t wanted) {
  std::lock_guard held(lock);
  int64_t size = std::bit_ceil((uint64_t)wanted);
  int64_t address = take_cached(PINNED, false, size, size);
  if (!address) {
    address = new_segment(size, PINNED, false);
    sim_memory.pinned += size;
    sim_memory.ever_pinned += size;
  }
  return hand_out(address, wanted);
}

// Joins two neighbours if both are cached and of one segment.
static void merge(int64_t first, int64_t second) {
  if (!is_same_segment(first, second)) return;
  if (blocks.at(first).allocation || blocks.at(second).allocation) return;
  cached.erase(fit_of(first));
  cached.erase(fit_of(second));
  blocks.at(first).size += blocks.at(second).size;
  blocks.erase(second);
  cached.insert(fit_of(first));
}

static void release(void* pointer) {
  std::lock_guard held(lock);
  int64_t address = (int64_t)pointer;
  auto& block = blocks.at(address);
  if (block.pool != PINNED) sim_memory.used -= block.size;
  block.allocation = 0;
  cached.insert(fit_of(address));
  merge(address, address + block.size);
  if (address != block.segment) merge(std::prev(blocks.find(address))->first, address);
}

static Block block_around(int64_t start, int64_t end) {
  std::lock_guard held(lock);
  auto after = blocks.upper_bound(start);
  if (after == blocks.begin()) return {};
  auto& [address, block] = *std::prev(after);
  return end <= address + block.size ? block : Block{};
}

// The number of the live allocation that holds all of this range, or 0.
extern "C" int64_t sim_allocation_at(int64_t start, int64_t end) {
  return block_around(start, end).allocation;
}

extern "C" int64_t sim_pool_at(int64_t address) { return block_around(address, address + 1).pool; }

// False for a pool that has lost all its graphs but not all its memory: torch refuses that one.
extern "C" bool sim_join_pool(int64_t pool) {
  std::lock_guard held(lock);
  auto is_in_pool = [&](auto& entry) { return entry.second.pool == pool; };
  if (!graphs[pool] && std::any_of(blocks.begin(), blocks.end(), is_in_pool)) return false;
  return ++graphs[pool];
}

extern "C" void sim_leave_pool(int64_t pool) {
  std::lock_guard held(lock);
  --graphs[pool];
}

extern "C" void sim_poison_after(int64_t allocation) {
  std::lock_guard held(lock);
  for (auto& [address, block] : blocks)
    if (block.allocation > allocation && block.pool > ORDINARY) poison(address, block.size);
}
