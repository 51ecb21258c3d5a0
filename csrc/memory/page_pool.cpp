#include "memory/page_pool.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace rondel {
namespace {

// The pool may exceed the peak by this part of it, since free ranges do not always fit.
constexpr std::size_t kSpareDivisor = 32;

}  // namespace

std::byte* PagePool::allocate(std::size_t bytes) {
  const std::size_t page = getpagesize();
  bytes = (bytes + page - 1) / page * page;
  const auto best_fit = [&] { return ranges_by_size_.lower_bound({bytes, nullptr}); };
  if (best_fit() == ranges_by_size_.end() && !grow(bytes)) return nullptr;
  const auto [size, start] = *best_fit();
  remove_range(ranges_.find(start));
  if (size > bytes) add_range(start + bytes, size - bytes);
  blocks_.emplace(start, bytes);
  used_ += bytes;
  peak_ = std::max(peak_, used_);
  return start;
}

bool PagePool::free(std::byte* block) {
  const auto found = blocks_.extract(block);
  if (!found) return false;
  used_ -= found.mapped();
  add_range(block, found.mapped());
  return true;
}

void PagePool::age() {
  earlier_peak_ = std::exchange(peak_, used_);
  shrink_to(limit());
}

std::size_t PagePool::limit() const {
  const std::size_t peak = std::max(peak_, earlier_peak_);
  return peak + peak / kSpareDivisor;
}

bool PagePool::grow(std::size_t bytes) {
  shrink_to(std::max(limit(), bytes) - bytes);
  const auto map = [&] {
    return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  };
  void* start = map();
  if (start == MAP_FAILED) {
    release_free_pages();
    if ((start = map()) == MAP_FAILED) return false;
  }
  madvise(start, bytes, MADV_HUGEPAGE);
  mapped_ += bytes;
  add_range(static_cast<std::byte*>(start), bytes);
  return true;
}

// The smallest ranges go first, as they are the least likely to fit.
void PagePool::shrink_to(std::size_t bytes) {
  while (mapped_ > bytes && !ranges_by_size_.empty()) {
    const auto [size, start] = *ranges_by_size_.begin();
    if (munmap(start, size) != 0) return;
    remove_range(ranges_.find(start));
    mapped_ -= size;
  }
}

void PagePool::add_range(std::byte* start, std::size_t bytes) {
  if (const auto after = ranges_.find(start + bytes); after != ranges_.end()) {
    bytes += after->second;
    remove_range(after);
  }
  if (auto before = ranges_.lower_bound(start); before != ranges_.begin()) {
    if (--before; before->first + before->second == start) {
      start = before->first;
      bytes += before->second;
      remove_range(before);
    }
  }
  ranges_.emplace(start, bytes);
  ranges_by_size_.emplace(bytes, start);
}

void PagePool::remove_range(Ranges::iterator range) {
  ranges_by_size_.erase({range->second, range->first});
  ranges_.erase(range);
}

}  // namespace rondel
