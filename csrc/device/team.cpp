#include "device/team.hpp"

#include <chrono>

#include "device/instructions.hpp"
#include "device/thread.hpp"

namespace rondel {

Team::~Team() {
  is_ending_ = true;
  ++calls_;
  calls_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void Team::share_out(std::uint32_t parts) {
  while (std::ssize(helpers_) + 1 < std::min<std::int64_t>(threads_, parts))
    helpers_.push_back(start_thread("rondel-helper", [this] { help(); }));
  unfinished_ = parts;
  untaken_ = parts;
  if (sleepers_.exchange(0) > 0) {
    ++calls_;
    calls_.notify_all();
  }
  while (take_part()) {
  }
  for (int looks = 0; unfinished_ > 0; ++looks) looks < 1000 ? relax() : std::this_thread::yield();
}

bool Team::take_part() {
  for (std::uint32_t left = untaken_; left > 0;) {
    if (!untaken_.compare_exchange_weak(left, left - 1)) continue;
    call_(work_, left - 1);
    --unfinished_;
    return true;
  }
  return false;
}

void Team::help() {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point last = Clock::now(); !is_ending_;) {
    if (take_part()) {
      helped_.fetch_add(1, std::memory_order_relaxed);
      last = Clock::now();
    } else if (Clock::now() - last < 100us) {  // The next slice of the operation is about to come.
      relax();
    } else {
      const std::uint32_t seen = calls_;
      ++sleepers_;
      if (untaken_ == 0 && !is_ending_) calls_.wait(seen);
      last = Clock::now();
    }
  }
}

}  // namespace rondel
