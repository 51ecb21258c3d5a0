// What a rank's watchdog says of it: what it has pending in each group, and what it waits for.
#pragma once

#include "engine/call.hpp"

namespace rondel {

struct Status {
  struct Wait {
    Call call;
    double seconds;
    bool blocks;      // a thread; otherwise the program polls it
    bool is_running;  // so every rank has made it
  };

  struct Queue {
    std::uint64_t group;
    std::uint64_t sequence;  // how many of the group's operations have finished here
    std::vector<int> ranks;  // only of a pair, whose other end may not have opened it
    std::vector<std::uint64_t> keys;
    bool has_joined = false, has_left = false;
    std::vector<Wait> waits;
  };

  bool is_known = false;  // not if the engine was too busy to look, or has too much pending to tell
  bool is_stuck = false;  // every thread that makes calls is blocked in one
  std::vector<Queue> queues;

  double longest_wait() const {
    double longest = 0;
    for (const Queue& queue : queues) {
      for (const Wait& wait : queue.waits) longest = std::max(longest, wait.seconds);
    }
    return longest;
  }
};

}  // namespace rondel
