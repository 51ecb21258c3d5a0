// A call in flight. Between `Engine::submit` and `done`, only the engine touches it and its memory.
#pragma once

#include <atomic>

#include "device/device.hpp"
#include "device/error.hpp"
#include "engine/call.hpp"

namespace rondel {

struct Operation {
  Call call;
  Buffer input, output;
  std::vector<std::uint64_t> flags;  // an allreduce combines these by OR

  // The size of an allgather's result is known only once ranks agree. The caller's output is a
  // guess: if it is wrong, the result is left in `spill`.
  std::vector<std::uint64_t> rows;  // by rank
  Memory spill;

  std::optional<Error> error;
  std::atomic<bool> done = false;     // its release publishes all of the above
  std::atomic<bool> awaited = false;  // a thread is blocked on it; only a hint, so relaxed
  bool deferred = false;              // some rank did not have it when ranks last compared

  bool is_done() const { return done.load(std::memory_order_acquire); }
};

}  // namespace rondel
