// Everything that is in flight in one process, and the thread that keeps it moving.
//
// Any thread may drive the engine, one at a time. A thread that waits for an operation drives, so a
// blocking call wakes nobody. The progress thread drives whenever there is work and nobody waits.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "device/cpu.hpp"
#include "engine/group.hpp"

namespace rondel {

class Engine {
 public:
  // `doorbells` has one for each rank of this host. With `may_spin`, every rank has a core of its
  // own. Large operations use this rank's `threads` while the program waits for them.
  Engine(std::shared_ptr<SharedMemory> doorbells, int own_doorbell, bool may_spin, int threads);
  ~Engine() { stop(); }

  // The engine lets go of a group once its ranks have left it.
  std::shared_ptr<Group> add_group(Topology topology, GroupMembers members, Wiring wiring);

  void add_window(std::shared_ptr<Window> window);
  // All ranks must call this at the same point, with nothing in flight.
  void set_tuning(Tuning tuning);

  // With `then_waits`, the caller promises to go straight on to `wait`.
  void submit(std::shared_ptr<Group> group, std::shared_ptr<Operation> operation, bool then_waits);
  using Inbox = std::vector<std::pair<std::shared_ptr<Group>, std::shared_ptr<Operation>>>;
  // Submits a receive from any rank, as its probes in the pairs.
  void submit_any(std::shared_ptr<Operation> receive, Inbox probes);
  // Runs an operation whose data rides on its signature, if nothing else is in flight and the other
  // ranks are about as far. If this returns false, the caller must submit it, and soon.
  bool try_at_once(Group& group, Operation& operation, bool then_waits);
  // Drives until the operation is done, for at most about `limit`. Returns whether it is.
  bool wait(const Operation& operation, Clock::duration limit);

  // Ends the progress thread, and fails what is pending and all that comes later.
  void stop();
  // Whether a transport or a device has failed, which leaves the ranks out of step for good.
  bool is_broken() const { return is_broken_; }
  // For the watchdog, by whose clock it is `now`. It does not wait long for a busy engine.
  Status status(double now, bool whole);
  // Fails what is pending and all that comes later. If that ends the process, it does so after the
  // `pause`: see `GpuAccess::abort`.
  void give_up(const Error& error, std::chrono::seconds pause = {});
  // The watchdog says here why the job stands still, for a wait that is about to reach its limit.
  void set_diagnosis(std::string text);
  std::string diagnosis_since(Clock::time_point time);
  // Describes a call in flight, whose fields only the engine may touch.
  std::string describe(const Operation& operation);
  std::map<std::string, std::uint64_t> statistics();
  // Turns tracing on or off, and returns what was traced since the last call.
  std::vector<Span> trace(bool on);
  bool is_traced() const { return is_traced_.load(std::memory_order_relaxed); }

 private:
  template <class Condition>
  void drive_until(Condition condition, bool is_waiter, Clock::duration limit);
  template <class Function>
  auto exclusively(Function function);
  bool try_advance(Clock::duration idle, Clock::duration& patience, bool then_sleeps = false);
  bool advance();
  bool listen();
  void fail(const Error& error, std::chrono::seconds pause = {});
  Status status_of_groups(double now, bool whole);
  std::shared_ptr<GpuAccess> gpu();
  void announce();
  void keep_moving();
  void poke();
  void wake_progress_thread();

  const std::shared_ptr<SharedMemory> doorbells_;
  Doorbell& doorbell_;
  const bool may_spin_;

  std::mutex drive_mutex_;  // guards the members of this paragraph
  Cpu cpu_;
  EngineShared shared_;
  std::vector<std::shared_ptr<Group>> groups_;
  std::optional<Error> failure_;
  Inbox taken_;

  std::mutex inbox_mutex_;  // guards this paragraph
  Inbox inbox_;
  std::shared_ptr<GpuAccess> gpu_;  // once an operation has used it
  std::string diagnosis_;
  Clock::time_point diagnosed_at_;

  // All sequentially consistent: a thread writes one and then reads another, to decide who drives.
  std::atomic<bool> has_mail_ = false, stopping_ = false, is_broken_ = false;
  std::atomic<int> unfinished_ = 0, waiters_ = 0;
  std::atomic<bool> is_traced_ = false;             // a hint for callers, so relaxed
  std::atomic<Clock::time_point> last_progress_{};  // only paces waits, so relaxed

  std::mutex park_mutex_;
  std::condition_variable unparked_;
  std::thread progress_thread_;
};

}  // namespace rondel
