// Counts the program's threads that have made calls, and those that are blocked in one. While any
// is free, it may yet make the call that other ranks wait for, so its rank is in no deadlock.
#pragma once

#include <atomic>

namespace rondel {

class Callers {
  // Only hints, so relaxed. Threads outlive engines, so these belong to the process.
  static inline std::atomic<int> members_ = 0, blocked_ = 0;

  template <std::atomic<int>& count>
  struct Counted {
    Counted() { count.fetch_add(1, std::memory_order_relaxed); }
    Counted(const Counted&) = delete;
    ~Counted() { count.fetch_sub(1, std::memory_order_relaxed); }
  };

 public:
  using Member = Counted<members_>;
  using Blocked = Counted<blocked_>;

  static bool all_are_blocked() {
    return blocked_.load(std::memory_order_relaxed) >= members_.load(std::memory_order_relaxed);
  }
};

}  // namespace rondel
