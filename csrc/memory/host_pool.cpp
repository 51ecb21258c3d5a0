#include "memory/host_pool.hpp"

#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>

#include "memory/imports.hpp"
#include "memory/page_pool.hpp"

namespace rondel {
namespace {

constexpr std::size_t kSmallestBlock = 128 << 10;
constexpr std::size_t kLargestBlock = std::size_t(1) << 48;
// One iteration of a loop may step several optimizers.
constexpr unsigned kStepsInAnAge = 8;

struct HostPool {
  std::mutex mutex;
  PagePool pages;
  std::atomic<bool> is_on = false;
  unsigned steps = 0;
  const std::uintptr_t page = getpagesize();
};

// Tensors are still freed after static objects have been destroyed, so the pool never is.
HostPool& host_pool = *new HostPool;

int allocate_block(void** block, std::size_t alignment, std::size_t bytes) noexcept {
  const bool fits = bytes >= kSmallestBlock && bytes < kLargestBlock && alignment <= host_pool.page;
  if (fits && host_pool.is_on) {
    const std::lock_guard lock(host_pool.mutex);
    if ((*block = host_pool.pages.allocate(bytes))) return 0;
  }
  return posix_memalign(block, alignment, bytes);
}

// The C library would keep the pages of a block from before the pool, such as a whole weight's.
void drop_pages_if_large(void* block) {
  const std::size_t bytes = malloc_usable_size(block);
  if (bytes < kSmallestBlock) return;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(block), page = host_pool.page;
  const std::uintptr_t first = (start + page - 1) / page * page,
                       end = (start + bytes) / page * page;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

template <bool drops_pages>
void free_block(void* block) noexcept {
  if (reinterpret_cast<std::uintptr_t>(block) % host_pool.page == 0) {
    const std::lock_guard lock(host_pool.mutex);
    if (host_pool.pages.free(static_cast<std::byte*>(block))) {
      if (!host_pool.is_on) host_pool.pages.release_free_pages();
      return;
    }
  }
  if (drops_pages && host_pool.is_on) drop_pages_if_large(block);
  std::free(block);
}

// A loader's worker has no steps, and would copy each free page that it writes.
void stop_in_child() {
  host_pool.mutex.unlock();
  stop_host_pool();
}

}  // namespace

bool start_host_pool(std::string_view library, bool drops_pages) {
  [[maybe_unused]] static const int watches_forks = pthread_atfork(
      [] { host_pool.mutex.lock(); }, [] { host_pool.mutex.unlock(); }, stop_in_child);
  const auto own_free = drops_pages ? free_block<true> : free_block<false>;
  // No block may come from the pool before `free` knows it.
  host_pool.is_on =
      redirect_import(library, "free", reinterpret_cast<void*>(own_free)) &&
      redirect_import(library, "posix_memalign", reinterpret_cast<void*>(allocate_block));
  malloc_trim(0);
  const std::lock_guard lock(host_pool.mutex);
  host_pool.pages.forget_peaks();
  return host_pool.is_on;
}

void stop_host_pool() {
  const std::lock_guard lock(host_pool.mutex);
  host_pool.is_on = false;
  host_pool.pages.release_free_pages();
}

void count_step_in_host_pool() {
  const std::lock_guard lock(host_pool.mutex);
  if (++host_pool.steps % kStepsInAnAge == 0) host_pool.pages.age();
}

std::pair<std::size_t, std::size_t> host_pool_bytes() {
  const std::lock_guard lock(host_pool.mutex);
  return {host_pool.pages.used_bytes(), host_pool.pages.mapped_bytes()};
}

}  // namespace rondel
