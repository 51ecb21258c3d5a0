// Who waits for whom, from every rank's status.
#pragma once

#include <span>

#include "engine/status.hpp"

namespace rondel {

// Waits in one call share one list, so that nothing grows with the square of the job.
using Ranks = std::shared_ptr<const std::vector<int>>;

struct Edge {
  int rank;
  const Status::Queue* queue;
  const Status::Wait* wait;
  Ranks members;  // of its group
  Ranks missing;  // the ranks that have not made its call, or whose GPUs have not reached it

  bool is_on_gpu() const { return queue->stage != Status::Stage::Host; }
};

std::vector<Edge> edges_of(std::span<const Status> statuses);

// The waits that have lasted `grace` seconds and can never end, since each needs a rank that is
// itself blocked for good.
std::vector<const Edge*> deadlocked(std::span<const Status> statuses, std::span<const Edge> edges,
                                    double grace);

// The ranks that hold an edge up: those at the ends of its chains of waits.
std::vector<int> culprits(const Edge& edge, std::span<const Edge> edges, int ranks);

}  // namespace rondel
