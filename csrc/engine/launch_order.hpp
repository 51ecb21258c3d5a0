// Keeps NCCL's kernels in one order on all GPUs, though process sets advance on their own.
//
// Two ranks that queued two sets' operations in opposite orders would wait for each other for ever.
// So each rank has one token, and an operation is queued only while its set holds the token of
// every member. A set waits for a token that a lesser set holds, and gives way to a greater one, so
// no cycle of waits can form and the greatest always gets through. It also gives way to a set that
// has won all of its tokens, since that one may be waiting for the GPU.
//
// The set of all ranks, which carries the gradients, needs no exchange for this. It takes each
// rank's token as soon as that is free, and every other set gives way to it. Another set goes ahead
// only when its members have all queued the same number of the world's operations, so it comes
// between the same two of those on each.
#pragma once

#include <optional>

#include "engine/exchange.hpp"
#include "engine/operation.hpp"

namespace rondel {

class LaunchToken {
 public:
  // Every member of a set passes its id, which also says which of two sets is the greater.
  Routine take(std::uint64_t set, Exchange& exchange) {
    if (set == kWorld) {
      Until free([&] { return !holder_; });
      co_await free;
      holder_ = kWorld;
      is_won_ = true;
      ++world_turns_;
      co_return;
    }
    for (;;) {
      Until decided([&] { return !holder_ || *holder_ > set || is_won_; });
      co_await decided;
      const bool taken = !holder_;
      if (taken) holder_ = set;
      // The OR of the counts and the OR of their complements share a bit if any two counts differ.
      exchange.open(Exchange::kAgreed, 3);
      std::ranges::copy(std::array<std::uint64_t, 3>{!taken, world_turns_, ~world_turns_},
                        exchange.words().begin());
      co_await exchange;
      const std::span<std::uint64_t> words = exchange.words();
      if (!words[0] && !(words[1] & words[2])) {
        is_won_ = true;
        co_return;
      }
      if (taken) give_back();
      // The pause lets a waiting set have the token. Waiting for it to be free could close a cycle.
      const Clock::time_point retry_at = Clock::now() + std::chrono::microseconds(200);
      Until paused([&] { return Clock::now() >= retry_at; });
      co_await paused;
    }
  }

  void give_back() {
    holder_.reset();
    is_won_ = false;
  }

 private:
  static constexpr std::uint64_t kWorld = 0;

  std::optional<std::uint64_t> holder_;
  bool is_won_ = false;
  std::uint64_t world_turns_ = 0;
};

}  // namespace rondel
