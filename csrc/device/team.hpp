// The further threads of a rank, which take parts of a large piece of work from its driver.
//
// The driver takes parts too, and waits only for those that a helper has begun. So a helper that
// sleeps, or has no core, delays nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace rondel {

class Team {
 public:
  // The driver is one of the `threads`. The others start when they are first needed.
  explicit Team(int threads) : threads_(threads) {}
  ~Team();

  int size() const { return threads_; }
  std::uint64_t parts_helped() const { return helped_.load(std::memory_order_relaxed); }

  // Calls `work(part)` for each part, on any thread. It must not throw.
  template <class Work>
  void run(std::uint32_t parts, const Work& work) {
    work_ = &work;
    call_ = [](const void* each, std::uint32_t part) { (*static_cast<const Work*>(each))(part); };
    share_out(parts);
  }

 private:
  void share_out(std::uint32_t parts);
  bool take_part();
  void help();

  const int threads_;
  std::vector<std::thread> helpers_;
  const void* work_ = nullptr;
  void (*call_)(const void*, std::uint32_t) = nullptr;
  // Taking a part acquires the two members above, and finishing one releases its results.
  alignas(128) std::atomic<std::uint32_t> untaken_ = 0, unfinished_ = 0;
  std::atomic<std::uint64_t> helped_ = 0;
  alignas(128) std::atomic<std::uint32_t> calls_ = 0, sleepers_ = 0;
  std::atomic<bool> is_ending_ = false;
};

}  // namespace rondel
