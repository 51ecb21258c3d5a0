// What a rank's watchdog says of it: what it has pending in each group, and what it waits for.
#pragma once

#include <cmath>

#include "engine/call.hpp"

namespace rondel {

struct Status {
  // Where calls are pending: in the engine, on a GPU's stream, or in the replay of a CUDA graph.
  enum class Stage : int { Host, Gpu, Replay };

  struct Wait {
    Call call;
    double seconds;
    bool blocks;              // a thread; otherwise the program polls it, or only a GPU waits
    bool is_running;          // so every rank has made it; on a GPU, this rank's GPU has begun it
    double limit = INFINITY;  // after which the program gives up this wait
  };

  struct Queue {
    std::uint64_t group = 0;
    // How many of the group's operations have finished here; on a GPU, how many have begun.
    std::uint64_t sequence = 0;
    std::vector<int> ranks{};  // only of a pair, whose other end may not have opened it
    std::vector<std::uint64_t> keys{};
    bool has_joined = false, has_left = false;
    std::vector<Wait> waits{};
    Stage stage = Stage::Host;

    // A bucket's list of tensors would not fit into a message.
    void add_wait(Wait wait) {
      static const auto kUnlisted =
          std::make_shared<Manifest>(std::vector<std::string>(), std::vector<std::uint64_t>());
      if (wait.call.manifest) wait.call.manifest = kUnlisted;
      waits.push_back(std::move(wait));
    }
  };

  bool is_known = false;  // not if the engine was too busy to look, or has too much pending to tell
  bool is_stuck = false;  // every thread that makes calls is blocked in one
  std::vector<Queue> queues;
  bool knows_gpu = false;  // the queues of the GPU are listed, however busy the engine is

  const Queue* find(std::uint64_t group, Stage stage) const {
    for (const Queue& queue : queues) {
      if (queue.group == group && queue.stage == stage) return &queue;
    }
    return nullptr;
  }

  double shortest_limit() const {
    double shortest = INFINITY;
    for (const Queue& queue : queues) {
      for (const Wait& wait : queue.waits) shortest = std::min(shortest, wait.limit);
    }
    return shortest;
  }

  double longest_wait() const {
    double longest = 0;
    for (const Queue& queue : queues) {
      for (const Wait& wait : queue.waits) longest = std::max(longest, wait.seconds);
    }
    return longest;
  }
};

}  // namespace rondel
