// A thread on every rank that answers for it, whatever the program is doing, and needs no GIL.
//
// No messages go while calls finish promptly. A rank that has waited for a second begins a probe:
// it asks all ranks for their status, again and again, and warns or fails the job by their answers.
// A rank that a lower one is asking leaves the probe to that one.
#pragma once

#include <functional>

#include "engine/engine.hpp"
#include "watchdog/control_channel.hpp"
#include "watchdog/deadlock_probe.hpp"

namespace rondel {

class Watchdog {
 public:
  // Starts to take the program's stack, if it has not yet. Returns it once it is there.
  using TakeStack = std::function<std::string()>;

  Watchdog(std::shared_ptr<Engine> engine, std::unique_ptr<ControlChannel> channel, int rank,
           std::vector<std::string> hostnames, Limits limits, TakeStack take_stack);
  ~Watchdog() { stop(); }

  // Returns whether this rank's uncaught exception is the job's first, as far as can be learnt.
  bool is_first_to_fail();

  // The text, of under a hundred bytes, comes out of the pipe that the rank gave to `take_summons`.
  void summon(int rank, std::string text);
  void take_summons(int pipe) { summons_pipe_ = pipe; }

  void stop();
  ControlChannel& channel() { return *channel_; }  // once it has stopped

 private:
  void keep_watch();
  void handle(ControlMessage message);
  void probe_if_waiting();
  // The seconds between two questions to a rank grow with the job, to keep the asker's load low.
  double period() const { return std::max(0.25, double(hostnames_.size()) / 100); }

  const std::shared_ptr<Engine> engine_;
  const std::unique_ptr<ControlChannel> channel_;
  const int rank_;
  const std::vector<std::string> hostnames_;
  const Limits limits_;
  TakeStack take_stack_;

  // Only the thread uses these. Its clock stands still while the process is suspended.
  double now_ = 0, next_look_ = 0, next_questions_ = 0, deferring_until_ = 0;
  std::optional<DeadlockProbe> probe_;
  int arbiter_ = 0;  // of claims: rank 0, or the sender of a verdict, since rank 0 may be lost
  bool has_verdict_ = false, has_ruled_ = false;

  std::mutex mutex_;  // guards this paragraph
  std::condition_variable changed_;
  bool stopping_ = false, wants_ruling_ = false;
  std::optional<bool> ruling_;
  std::vector<std::pair<int, std::string>> summons_;

  std::atomic<int> summons_pipe_ = -1;

  std::thread thread_;
};

}  // namespace rondel
