// Follows operations on a GPU until the GPU has run them, so that the watchdog can report one that
// is stuck while the host has long gone on. Any thread may use it.
//
// An ordinary operation has two events, which a thread of the watch looks at. The watchdog does not
// look itself, since a call to the driver can be held up by another thread's. An operation in a
// graph has two counters in host memory instead, which each replay raises.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>
#include <thread>

#include "device/cuda/gpu.hpp"
#include "engine/status.hpp"

namespace rondel {

class GpuWatch {
 public:
  explicit GpuWatch(Gpu& gpu);
  ~GpuWatch() { stop(); }
  // Ends the thread, which must not call the driver while the process exits.
  void stop();

  struct Result {
    Event ready;
    std::uint64_t number = 0;  // results become ready in this order
  };
  using Ticket = std::uint64_t;
  // Call it before the first call to NCCL, which may never return. Every rank of the group must
  // open and close the same tickets. The events may be null.
  Ticket open(const Call& call, std::uint64_t group, Event input_ready);
  Result close(Ticket ticket, Event ready);
  // The number of the first result that is not ready, which may be one that is yet to come.
  std::uint64_t first_unready();

  struct Replayed {
    Call call;
    std::uint64_t group;
    std::shared_ptr<Graph> graph;
    const volatile std::uint64_t *begun, *finished;
  };
  void follow(Replayed operation);
  // Whether a graph that can still be replayed holds an operation of this group, or of any.
  bool has_graph(std::optional<std::uint64_t> group = {});

  // For a group that has been left. Its id may be given to one with other ranks.
  void forget(std::uint64_t group);

  // `now` is by the watchdog's clock.
  std::vector<Status::Queue> status(double now);

 private:
  struct Queued {
    Call call;
    std::optional<std::uint64_t> group;  // empty once it is forgotten
    Event input_ready;
    std::optional<Result> result{};
    bool has_begun = false;
    std::optional<double> first_since{};  // when the watchdog first saw it at the front
  };
  struct Followed : Replayed {
    std::uint64_t replay = 0;  // the one that the watchdog last saw running, and since when
    double since = 0;
  };

  void keep_looking();
  bool retire_front(std::unique_lock<std::mutex>& lock);

  Gpu& gpu_;
  std::mutex mutex_;  // guards all below, and is never held during a call to the driver
  std::deque<Queued> queued_;
  Ticket first_ticket_ = 0;
  std::uint64_t results_ = 0;
  std::vector<Followed> followed_;
  // By group: the operations that the GPU has begun, and those in the replays of dead graphs.
  std::map<std::uint64_t, std::uint64_t> begun_, replayed_;
  bool stopping_ = false;
  std::condition_variable stopped_;
  std::thread thread_;
};

}  // namespace rondel
