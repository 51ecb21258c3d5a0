#include "watchdog/deadlock_probe.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "engine/diagnostics.hpp"

namespace rondel {
namespace {

constexpr double kDeadlockGrace = 2.2;  // just beyond a group's own, whose error leaves it usable
constexpr double kAnswerTime = 3, kStackTime = 3;

std::string in_seconds(double seconds) { return std::to_string(std::lround(seconds)) + " s"; }

const char* verb(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

// A call that goes through host memory keeps its host waiting too, but its GPU knows the cause.
const Edge& deepest(const Edge& edge, std::span<const Edge> edges) {
  for (const Edge& other : edges) {
    if (edge.wait->is_running && other.is_on_gpu() && other.rank == edge.rank &&
        !edge.is_on_gpu() && other.queue->group == edge.queue->group)
      return other;
  }
  return edge;
}

}  // namespace

std::optional<ControlMessage> DeadlockProbe::question(int rank, double now) {
  if (asked_at_[rank]) return std::nullopt;
  asked_at_[rank] = now;
  return ControlMessage{.topic = ControlMessage::Topic::Question,
                        .flag = rank == stack_of_ && stack_.empty(),
                        .text = diagnosis_};
}

void DeadlockProbe::take(ControlMessage answer) {
  asked_at_[answer.sender].reset();
  statuses_[answer.sender] = std::move(answer.status);
  if (answer.sender == stack_of_ && !answer.text.empty()) stack_ = std::move(answer.text);
}

DeadlockProbe::Outcome DeadlockProbe::conclude(double now) {
  std::vector<int> silent;
  double silence = 0;
  for (int rank = 0; rank < std::ssize(statuses_); ++rank) {
    if (!asked_at_[rank]) continue;
    statuses_[rank].is_stuck = false;  // it may have moved on since
    silence = std::max(silence, now - *asked_at_[rank]);
    if (now - *asked_at_[rank] < std::min(kAnswerTime, limits_.timeout / 3)) continue;
    silent.push_back(rank);
    statuses_[rank] = {};
  }
  const std::vector<Edge> edges = edges_of(statuses_);
  if (std::optional<Error> error = find_deadlock(edges)) return {.failure = std::move(error)};
  if (std::optional<Error> error = find_lost_replay(edges)) return {.failure = std::move(error)};
  diagnose(edges, silent);

  // Ranks that have finished may wait for any length of time, while another saves.
  const auto order = [](const Edge& edge) {
    return std::pair(edge.wait->call.spec.kind != Kind::Leave, edge.wait->seconds);
  };
  const auto longest = std::ranges::max_element(edges, {}, order);
  if (longest == edges.end()) return {};
  const auto [can_time_out, waited] = order(*longest);
  const bool timed_out = waited >= limits_.timeout && can_time_out;
  if (silence >= limits_.silence ||
      (!silent.empty() && (timed_out || silence >= limits_.timeout))) {
    const bool is_alone = silent.size() > 1 && silent.size() + 1 == statuses_.size();
    return {
        .failure = Error(
            describe(*longest, edges, {}, silent) +
                "A rank that does not answer is frozen, or its host is down or cut off. Check " +
                (is_alone ? "the network of " + hostnames_[rank_] + " first" : "that host") +
                ", and restart from a checkpoint.",
            Cause::Peer)};
  }

  double& warned_at = warned_at_[can_time_out];
  if (waited < warned_at) warned_at = 0;  // this is another wait
  const double due =
      std::min(can_time_out ? limits_.timeout : INFINITY, std::max(limits_.warning, 2 * warned_at));
  if (waited < due - 1) return {};
  const Edge& edge = deepest(*longest, edges);
  const std::vector<int> late = culprits(edge, edges, int(statuses_.size()));
  // With no rank to name yet, one may be about to count as silent.
  const bool is_clear =
      has_stack(late, waited - due) && (silence == 0 || !silent.empty() || !late.empty());
  if (waited < due || !is_clear) return {};
  const std::string text = describe(edge, edges, late, silent);
  stack_of_ = -1;
  stack_.clear();
  if (timed_out) {
    return {.failure = Error(text + "That is longer than RONDEL_TIMEOUT. Look for what keeps that "
                                    "rank, or raise the limit.",
                             Cause::Stall)};
  }
  warned_at = waited;
  return {.warning = "Rondel: " + text +
                     (silent.empty() ? "The job goes on waiting. RONDEL_STALL_WARNING sets when "
                                       "this is said, and RONDEL_TIMEOUT when to give up.\n"
                                     : "The job fails after " +
                                           in_seconds(std::min(limits_.silence, limits_.timeout)) +
                                           " with no answer.\n")};
}

std::optional<Error> DeadlockProbe::find_deadlock(std::span<const Edge> edges) {
  const std::vector<const Edge*> stuck = deadlocked(statuses_, edges, kDeadlockGrace);
  std::vector<Side> sides;
  std::set<std::uint64_t> groups;
  Hash mark;
  std::map<std::uint64_t, std::string> texts;
  const auto members_of = [&](const Edge& edge) -> const std::string& {
    std::string& text = texts[edge.queue->group];
    return text.empty() ? text = rank_list(*edge.members) : text;
  };
  for (const Edge* edge : stuck) {
    groups.insert(edge->queue->group);
    if (sides.empty() || sides.back().rank != edge->rank) {
      const bool is_in_a_set =
          edge->queue->group != 0 && edge->wait->call.spec.kind != Kind::Transfer;
      sides.push_back(
          {edge->rank, &edge->wait->call, is_in_a_set ? " among " + members_of(*edge) : ""});
    }
    mark.add(Hash(edge->rank, edge->queue->group, edge->queue->sequence, edge->wait->call.key())
                 .value());
  }
  if (std::exchange(suspected_, mark.value()) != mark.value() || stuck.empty()) return std::nullopt;
  const std::size_t members = stuck[0]->members->size();
  const bool has_probe =
      std::ranges::any_of(sides, [](const Side& side) { return side.call->is_probe; });
  if (groups.size() == 1 && sides.size() == members && !has_probe)
    return std::nullopt;  // the group sees to it
  return Error(describe_deadlock(sides), Cause::Mismatch);
}

// A rank lets its replays finish before it leaves, and before it makes an ordinary call on the same
// GPUs. So a replay that it lacks then will never come.
std::optional<Error> DeadlockProbe::find_lost_replay(std::span<const Edge> edges) const {
  const std::string remedy = "\nEvery rank must replay the same graphs, in the same order.";
  std::set<const std::vector<int>*> checked;
  for (const Edge& edge : edges) {
    if (edge.queue->stage != Status::Stage::Replay || !checked.insert(edge.missing.get()).second)
      continue;
    const std::string graph = "the CUDA graph that holds " + describe_call(edge.wait->call);
    for (const int rank : *edge.missing) {
      const Status& status = statuses_[rank];
      const Status::Queue* world = status.find(0, Status::Stage::Host);
      if (world && world->has_left)
        return Error(with_hosts({rank}) + " shut down without replaying " + graph + remedy,
                     Cause::Peer);
      const Status::Queue* queue = status.find(edge.queue->group, Status::Stage::Host);
      if (!queue || !status.is_stuck || edge.wait->seconds < kDeadlockGrace) continue;
      for (const Status::Wait& wait : queue->waits) {
        if (!wait.blocks || !wait.call.on_gpu || wait.is_running || wait.seconds < kDeadlockGrace)
          continue;
        return Error(with_hosts({rank}) + " waits in " + describe_call(wait.call) +
                         " without having replayed " + graph + remedy,
                     Cause::Mismatch);
      }
    }
  }
  return std::nullopt;
}

void DeadlockProbe::diagnose(std::span<const Edge> edges, const std::vector<int>& silent) {
  const auto time_left = [](const Edge& edge) { return edge.wait->limit - edge.wait->seconds; };
  const auto nearest = std::ranges::min_element(edges, {}, time_left);
  diagnosis_.clear();
  if (nearest == edges.end() || !(time_left(*nearest) < kStackTime)) return;
  const std::vector<int> late = culprits(*nearest, edges, int(statuses_.size()));
  has_stack(late, 0);
  if (!late.empty() || !silent.empty()) diagnosis_ = describe(*nearest, edges, late, silent);
}

bool DeadlockProbe::has_stack(std::span<const int> late, double overdue) {
  if (late.empty()) return true;
  if (std::exchange(stack_of_, late[0]) != late[0]) stack_.clear();
  return !stack_.empty() || overdue > kStackTime;
}

std::string DeadlockProbe::describe(const Edge& edge, std::span<const Edge> edges,
                                    const std::vector<int>& late,
                                    const std::vector<int>& silent) const {
  std::vector<int> waiting;
  for (const Edge& other : edges) {
    if (other.queue->group == edge.queue->group && other.queue->stage == edge.queue->stage &&
        other.wait->call.key() == edge.wait->call.key())
      waiting.push_back(other.rank);
  }
  std::string text;
  if (!silent.empty()) text += with_hosts(silent) + verb(silent, " does", " do") + " not answer.\n";
  if (!late.empty())
    text += with_hosts(late) + verb(late, " is", " are") + " late" +
            (edge.is_on_gpu() ? verb(late, ": its GPU has not reached the call.\n",
                                     ": their GPUs have not reached the call.\n")
                              : ".\n");
  if (text.empty()) {
    text = edge.is_on_gpu() ? "every rank's GPU has begun the call"
                            : "every rank answers and has made the call";
    text += ", so a link may be slow or broken.\n";
  }
  constexpr const char* kWhere[] = {" in ", " for the GPU to finish ",
                                    " for a CUDA graph to replay "};
  text += "  " + rank_list(waiting) + verb(waiting, " has", " have") + " waited " +
          in_seconds(edge.wait->seconds) + kWhere[int(edge.queue->stage)] +
          describe_call(edge.wait->call) + "\n";
  if (late.empty() || stack_.empty()) return text;
  return text + "Python stack of " + rank_list({late[0]}) + ":\n" + stack_;
}

std::string DeadlockProbe::with_hosts(const std::vector<int>& ranks) const {
  constexpr std::size_t kMostHosts = 4;
  std::vector<std::string> hosts;
  for (const int rank : ranks) {
    if (hosts.size() <= kMostHosts && std::ranges::find(hosts, hostnames_[rank]) == hosts.end())
      hosts.push_back(hostnames_[rank]);
  }
  std::string text = rank_list(ranks) + " on " + hosts[0];
  for (std::size_t i = 1; i < std::min(hosts.size(), kMostHosts); ++i) text += ", " + hosts[i];
  return hosts.size() > kMostHosts ? text + " and other hosts" : text;
}

}  // namespace rondel
