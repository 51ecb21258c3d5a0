// A pool of mapped pages for large blocks, which holds little more than its blocks' recent peak.
//
// Free ranges are split and merged, so their pages serve blocks of any size without new faults.
// If no range fits and a new one would pass the limit, free ranges go back to the system first.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

namespace rondel {

// The caller must serialize all calls.
class PagePool {
 public:
  // Returns null if the system has no memory.
  std::byte* allocate(std::size_t bytes);

  // Returns false if the block is not one of this pool's.
  bool free(std::byte* block);

  // Forgets the peaks from before the previous call, and gives back what only they needed.
  void age();

  void forget_peaks() { peak_ = earlier_peak_ = used_; }
  void release_free_pages() { shrink_to(0); }
  std::size_t used_bytes() const { return used_; }
  std::size_t mapped_bytes() const { return mapped_; }

 private:
  using Ranges = std::map<std::byte*, std::size_t>;

  std::size_t limit() const;
  bool grow(std::size_t bytes);
  void shrink_to(std::size_t bytes);
  void add_range(std::byte* start, std::size_t bytes);
  void remove_range(Ranges::iterator range);

  std::unordered_map<std::byte*, std::size_t> blocks_;
  Ranges ranges_;
  std::set<std::pair<std::size_t, std::byte*>> ranges_by_size_;
  std::size_t used_ = 0, mapped_ = 0, peak_ = 0, earlier_peak_ = 0;
};

}  // namespace rondel
