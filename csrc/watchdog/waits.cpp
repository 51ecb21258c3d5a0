#include "watchdog/waits.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

namespace rondel {
namespace {

// Listing all who lack a call takes a pass over its group. Beyond so many different calls, a few
// must do: any of them is enough for a deadlock, and those that wait for nothing come first.
constexpr int kCallsListedInFull = 64;
constexpr std::size_t kFew = 8;

bool lacks(const Status& status, const Status::Queue& waiting, const Call& call,
           std::uint64_t key) {
  if (!status.is_known) return false;
  const Status::Queue* queue = status.find(waiting.group, Status::Stage::Host);
  if (!queue) return true;  // a pair that it has not opened
  // It may have finished the call already, or be about to answer it with a proxy or an error.
  if (queue->sequence > waiting.sequence || queue->has_left) return false;
  if (queue->has_joined && call.spec.kind != Kind::Leave) return false;
  return std::ranges::find(queue->keys, key) == queue->keys.end();
}

// Whether its GPU has yet to begin the group's operation with this number, which counts from 1.
bool lags(const Status& status, const Status::Queue& waiting, std::uint64_t number) {
  const Status::Queue* queue = status.find(waiting.group, waiting.stage);
  return status.knows_gpu && (queue ? queue->sequence : 0) < number;
}

// A set's ranks are those that have a queue for it.
std::map<std::uint64_t, Ranks> members_of(std::span<const Status> statuses) {
  std::map<std::uint64_t, std::vector<int>> found;
  for (int rank = 0; rank < std::ssize(statuses); ++rank) {
    found[0].push_back(rank);
    for (const Status::Queue& queue : statuses[rank].queues) {
      if (queue.group == 0) continue;
      std::vector<int>& ranks = found[queue.group];
      ranks.push_back(rank);
      ranks.insert(ranks.end(), queue.ranks.begin(), queue.ranks.end());
    }
  }
  std::map<std::uint64_t, Ranks> members;
  for (auto& [group, ranks] : found) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    members[group] = std::make_shared<const std::vector<int>>(std::move(ranks));
  }
  return members;
}

}  // namespace

std::vector<Edge> edges_of(std::span<const Status> statuses) {
  const Ranks nobody = std::make_shared<const std::vector<int>>();
  const std::map<std::uint64_t, Ranks> members = members_of(statuses);
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint64_t>, Ranks> known;
  std::map<std::uint64_t, std::pair<int, std::vector<int>>> groups;
  std::map<std::tuple<std::uint64_t, Status::Stage, std::uint64_t>, Ranks> known_on_gpus;
  std::vector<Edge> edges;
  for (int rank = 0; rank < std::ssize(statuses); ++rank) {
    for (const Status::Queue& queue : statuses[rank].queues) {
      for (const Status::Wait& wait : queue.waits) {
        Edge& edge = edges.emplace_back(Edge{rank, &queue, &wait, members.at(queue.group), nobody});
        if (edge.is_on_gpu()) {
          const std::uint64_t number = queue.sequence + !wait.is_running;
          Ranks& missing = known_on_gpus[{queue.group, queue.stage, number}];
          if (!missing) {
            std::vector<int> behind = *edge.members;
            std::erase_if(behind, [&](int other) { return !lags(statuses[other], queue, number); });
            missing = std::make_shared<const std::vector<int>>(std::move(behind));
          }
          edge.missing = missing;
          continue;
        }
        if (wait.is_running) continue;
        const std::uint64_t key = wait.call.key();
        const auto [entry, is_new] = known.try_emplace({queue.group, queue.sequence, key}, nobody);
        if (is_new) {
          auto& [calls, candidates] = groups[queue.group];
          if (calls++ == 0) {
            candidates = *edge.members;
            std::ranges::stable_partition(
                candidates, [&](int other) { return statuses[other].longest_wait() == 0; });
          }
          std::vector<int> missing;
          for (const int other : candidates) {
            if (lacks(statuses[other], queue, wait.call, key)) missing.push_back(other);
            if (calls > kCallsListedInFull && missing.size() == kFew) break;
          }
          std::ranges::sort(missing);
          entry->second = std::make_shared<const std::vector<int>>(std::move(missing));
        }
        edge.missing = entry->second;
      }
    }
  }
  return edges;
}

std::vector<const Edge*> deadlocked(std::span<const Status> statuses, std::span<const Edge> edges,
                                    double grace) {
  struct Need {  // of the ranks that wait in one call
    std::size_t dead = 0;
    std::vector<int> waiting;
  };
  std::vector<const Edge*> blocked;
  std::vector<bool> is_dead(statuses.size());
  std::map<const std::vector<int>*, Need> needs;
  std::vector<int> living;
  for (const Edge& edge : edges) {
    if (!edge.wait->blocks || !statuses[edge.rank].is_stuck) continue;
    blocked.push_back(&edge);
    is_dead[edge.rank] = true;
    needs[edge.missing.get()].waiting.push_back(edge.rank);
    if (!(edge.wait->seconds >= grace)) living.push_back(edge.rank);
  }
  std::vector<std::vector<Need*>> needed_by(statuses.size());
  for (auto& [missing, need] : needs) {
    for (const int rank : *missing) {
      if (is_dead[rank]) needed_by[rank].push_back(&need);
      need.dead += is_dead[rank];
    }
    if (need.dead == 0) living.insert(living.end(), need.waiting.begin(), need.waiting.end());
  }
  // A rank lives if any one of its threads may get through.
  while (!living.empty()) {
    const int rank = living.back();
    living.pop_back();
    if (!is_dead[rank]) continue;
    is_dead[rank] = false;
    for (Need* need : needed_by[rank]) {
      if (--need->dead == 0)
        living.insert(living.end(), need->waiting.begin(), need->waiting.end());
    }
  }
  std::erase_if(blocked, [&](const Edge* edge) { return !is_dead[edge->rank]; });
  return blocked;
}

std::vector<int> culprits(const Edge& edge, std::span<const Edge> edges, int ranks) {
  std::vector<std::vector<const std::vector<int>*>> needs(ranks);
  for (const Edge& next : edges) {
    // A GPU is held up by other GPUs, whatever its host waits for.
    const bool holds_up =
        edge.is_on_gpu() ? next.is_on_gpu() && next.wait->is_running : next.wait->blocks;
    if (holds_up && !next.missing->empty()) needs[next.rank].push_back(next.missing.get());
  }
  std::vector<bool> is_reached(ranks);
  std::map<const std::vector<int>*, bool> is_followed;
  for (std::vector open{edge.missing.get()}; !open.empty();) {
    const std::vector<int>* missing = open.back();
    open.pop_back();
    if (std::exchange(is_followed[missing], true)) continue;
    for (const int rank : *missing) {
      if (!is_reached[rank]) open.insert(open.end(), needs[rank].begin(), needs[rank].end());
      is_reached[rank] = true;
    }
  }
  std::vector<int> ends;
  for (int rank = 0; rank < ranks; ++rank) {
    if (is_reached[rank] && needs[rank].empty()) ends.push_back(rank);
  }
  return ends.empty() ? *edge.missing : ends;
}

}  // namespace rondel
