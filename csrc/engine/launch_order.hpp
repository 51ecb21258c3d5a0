// Keeps NCCL's kernels in one order on all GPUs, though process sets advance on their own.
//
// Two ranks that queued two sets' operations in opposite orders would wait for each other for ever.
// So each rank has one token, and an operation is queued only while its set holds the token of
// every member. A set waits for a token that a lesser set holds, and gives way to a greater one, so
// no cycle of waits can form and the greatest always gets through.
#pragma once

#include <optional>

#include "engine/exchange.hpp"
#include "engine/operation.hpp"

namespace rondel {

class LaunchToken {
 public:
  // Every member of a set passes the same `precedence`, which no other set has.
  Routine take(std::uint64_t precedence, Exchange& exchange) {
    for (;;) {
      Until decided([&] { return !holder_ || *holder_ > precedence; });
      co_await decided;
      const bool taken = !holder_;
      if (taken) holder_ = precedence;
      exchange.open(Exchange::kAgreed, 1);
      exchange.words()[0] = !taken;
      co_await exchange;
      if (!exchange.words()[0]) co_return;
      if (taken) give_back();
      // The pause lets a waiting set have the token. Waiting for it to be free could close a cycle.
      const Clock::time_point retry_at = Clock::now() + std::chrono::microseconds(200);
      Until paused([&] { return Clock::now() >= retry_at; });
      co_await paused;
    }
  }

  void give_back() { holder_.reset(); }

 private:
  std::optional<std::uint64_t> holder_;
};

}  // namespace rondel
