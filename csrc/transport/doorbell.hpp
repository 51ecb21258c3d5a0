// Each rank has a doorbell in shared memory. Whoever gives it something to do rings, so that a
// waiting rank can sleep and still wake at once. Ringing costs a system call only if somebody
// sleeps.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace rondel {

class alignas(128) Doorbell {
 public:
  // Call after publishing the news.
  void ring() {
    // Pairs with the fence in sleep_unless: either we see the sleeper, or it sees the news.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!listening_.load(std::memory_order_relaxed)) return;
    // Only the first ring wakes: a woken thread may wait for a core through many more.
    if (!listening_.exchange(0)) return;
    rings_.fetch_add(1);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

  // Takes a last look with `news`, which returns how long to sleep: zero if there is any.
  template <class News>
  void sleep_unless(News news) {
    // Read before listening, so that whoever clears the flag also moves the count past it.
    const std::uint32_t seen = rings_.load();
    listening_.store(1);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // pairs with the fence in ring
    const std::int64_t nanoseconds = std::chrono::nanoseconds(news()).count();
    if (nanoseconds <= 0) return;
    const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
    syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, &limit, nullptr, 0);
  }

 private:
  std::atomic<std::uint32_t> rings_;
  std::atomic<std::uint32_t> listening_;
};

}  // namespace rondel
