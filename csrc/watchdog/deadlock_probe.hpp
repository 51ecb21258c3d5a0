// Works out on one rank why the job stands still. The probe decides, and the watchdog sends.
#pragma once

#include "watchdog/control_message.hpp"
#include "watchdog/waits.hpp"

namespace rondel {

struct Limits {  // in seconds; infinite for never
  double warning, timeout, silence;
};

class DeadlockProbe {
 public:
  DeadlockProbe(int rank, std::span<const std::string> hostnames, Limits limits)
      : rank_(rank),
        hostnames_(hostnames),
        limits_(limits),
        statuses_(hostnames.size()),
        asked_at_(hostnames.size()) {}

  // The question for a rank, unless it has yet to answer the last one.
  std::optional<ControlMessage> question(int rank, double now);
  void take(ControlMessage answer);

  struct Outcome {
    std::string warning{};
    std::optional<Error> failure{};
  };
  Outcome conclude(double now);

 private:
  std::optional<Error> find_deadlock(std::span<const Edge> edges);
  std::optional<Error> find_lost_replay(std::span<const Edge> edges) const;
  // Returns whether the late rank's stack has come, or it is too late to wait for the stack.
  bool has_stack(std::span<const int> late, double overdue);
  std::string describe(const Edge& edge, std::span<const Edge> edges, const std::vector<int>& late,
                       const std::vector<int>& silent) const;
  // Explains the wait that is nearest to a limit of its own, if one is near.
  void diagnose(std::span<const Edge> edges, const std::vector<int>& silent);
  std::string with_hosts(const std::vector<int>& ranks) const;

  const int rank_;
  const std::span<const std::string> hostnames_;
  const Limits limits_;
  std::vector<Status> statuses_;
  std::vector<std::optional<double>> asked_at_;  // for ranks that owe an answer
  int stack_of_ = -1;
  std::string stack_, diagnosis_;
  std::uint64_t suspected_ = 0;  // a deadlock counts once it has been seen twice
  double warned_at_[2] = {};  // how long the wait had lasted: in a shutdown, and in any other call
};

}  // namespace rondel
