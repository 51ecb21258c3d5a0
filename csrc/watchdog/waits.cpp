#include "watchdog/waits.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace rondel {
namespace {

bool lacks(const Status& status, const Status::Queue& waiting, const Call& call,
           std::uint64_t key) {
  if (!status.is_known) return false;
  const auto queue = std::ranges::find(status.queues, waiting.group, &Status::Queue::group);
  if (queue == status.queues.end()) return true;  // a pair that it has not opened
  // It may have finished the call already, or be about to answer it with a proxy or an error.
  if (queue->sequence > waiting.sequence || queue->has_left) return false;
  if (queue->has_joined && call.recipe.kind != Kind::Leave) return false;
  return std::ranges::find(queue->keys, key) == queue->keys.end();
}

}  // namespace

std::vector<Edge> edges_of(std::span<const Status> statuses) {
  std::vector<int> world(statuses.size());
  std::iota(world.begin(), world.end(), 0);
  std::vector<Edge> edges;
  for (const int rank : world) {
    for (const Status::Queue& queue : statuses[rank].queues) {
      for (const Status::Wait& wait : queue.waits) {
        Edge& edge = edges.emplace_back(Edge{rank, &queue, &wait, {}});
        if (wait.is_running) continue;
        const std::uint64_t key = wait.call.key();
        for (const int other : queue.group == 0 ? world : queue.ranks) {
          if (lacks(statuses[other], queue, wait.call, key)) edge.missing.push_back(other);
        }
      }
    }
  }
  return edges;
}

std::vector<const Edge*> deadlocked(std::span<const Status> statuses, std::span<const Edge> edges,
                                    double grace) {
  std::vector<const Edge*> blocked;
  std::vector<bool> is_dead(statuses.size());
  for (const Edge& edge : edges) {
    if (!edge.wait->blocks || !statuses[edge.rank].is_stuck) continue;
    blocked.push_back(&edge);
    is_dead[edge.rank] = true;
  }
  // A rank lives if any one of its threads may get through.
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Edge* edge : blocked) {
      const bool is_hopeless =
          edge->wait->seconds >= grace &&
          std::ranges::any_of(edge->missing, [&](int rank) { return is_dead[rank]; });
      if (is_hopeless || !is_dead[edge->rank]) continue;
      is_dead[edge->rank] = false;
      changed = true;
    }
  }
  std::erase_if(blocked, [&](const Edge* edge) { return !is_dead[edge->rank]; });
  return blocked;
}

std::vector<int> culprits(const Edge& edge, std::span<const Edge> edges, int ranks) {
  std::vector<bool> is_reached(ranks), waits(ranks);
  for (const int rank : edge.missing) is_reached[rank] = true;
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Edge& next : edges) {
      if (!is_reached[next.rank] || !next.wait->blocks) continue;
      for (const int rank : next.missing) {
        changed |= !is_reached[rank];
        is_reached[rank] = waits[next.rank] = true;
      }
    }
  }
  std::vector<int> ends;
  for (int rank = 0; rank < ranks; ++rank) {
    if (is_reached[rank] && !waits[rank]) ends.push_back(rank);
  }
  return ends.empty() ? edge.missing : ends;
}

}  // namespace rondel
