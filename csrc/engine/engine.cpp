#include "engine/engine.hpp"

#include "algorithms/algorithms.hpp"
#include "device/instructions.hpp"
#include "device/thread.hpp"
#include "engine/callers.hpp"
#include "engine/diagnostics.hpp"

namespace rondel {
namespace {

using namespace std::chrono_literals;

// A waiter has nothing better to do. The progress thread takes its core from the backward pass.
constexpr Clock::duration kWaiterSpin = 200us, kProgressSpin = 20us;
constexpr Clock::duration kLeastPause = 2ms, kMostPause = 50ms;  // between pokes
constexpr Clock::duration kLongestSleep = 1s;

}  // namespace

Engine::Engine(std::shared_ptr<SharedMemory> doorbells, int own_doorbell, bool may_spin,
               int threads)
    : doorbells_(std::move(doorbells)),
      doorbell_(reinterpret_cast<Doorbell*>(doorbells_->data())[own_doorbell]),
      may_spin_(may_spin),
      cpu_(instruction_sets().front(), threads),
      shared_{reinterpret_cast<Doorbell*>(doorbells_->data()), cpu_} {
  progress_thread_ = start_thread("rondel", [this] { keep_moving(); });
}

// A driver that found the lock taken may have gone to sleep, so ring on the way out.
template <class Function>
auto Engine::exclusively(Function function) {
  struct RingLast {
    ~RingLast() { doorbell.ring(); }
    Doorbell& doorbell;
  } const ring{doorbell_};
  const std::lock_guard lock(drive_mutex_);
  return function();
}

std::shared_ptr<Group> Engine::add_group(Topology topology, GroupMembers members, Wiring wiring) {
  const std::shared_ptr<Doorbell> doorbell(doorbells_, &doorbell_);
  wiring.network_rings = wiring.network && wiring.network->ring_on_news(doorbell);
  return exclusively([&] {
    return groups_.emplace_back(std::make_shared<Group>(topology, members, wiring, shared_));
  });
}

void Engine::add_window(std::shared_ptr<Window> window) {
  exclusively([&] { shared_.windows.add(std::move(window)); });
}

void Engine::set_tuning(Tuning tuning) {
  exclusively([&] { shared_.tuning = std::move(tuning); });
}

void Engine::submit(std::shared_ptr<Group> group, std::shared_ptr<Operation> operation,
                    bool then_waits) {
  {
    const std::lock_guard lock(inbox_mutex_);
    if (operation->access && !gpu_) gpu_ = operation->access;
    inbox_.emplace_back(std::move(group), std::move(operation));
    ++unfinished_;
    has_mail_ = true;
  }
  if (then_waits) return;
  doorbell_.ring();
  wake_progress_thread();
}

void Engine::submit_any(std::shared_ptr<Operation> receive, Inbox probes) {
  const auto choice = std::make_shared<Choice>(Choice{receive, probes.size()});
  for (const auto& [group, probe] : probes) probe->choice = choice;
  {
    const std::lock_guard lock(inbox_mutex_);
    if (receive->access && !gpu_) gpu_ = receive->access;
    std::ranges::move(probes, std::back_inserter(inbox_));
    ++unfinished_;
    has_mail_ = true;
  }
  doorbell_.ring();
  wake_progress_thread();
}

bool Engine::try_at_once(Group& group, Operation& operation, bool then_waits) {
  // A caller that has other work must not give its core away.
  if (!(may_spin_ || then_waits) || unfinished_ > 0) return false;
  const std::unique_lock lock(drive_mutex_, std::try_to_lock);
  return lock && !failure_ && !shared_.trace.is_on && group.try_at_once(operation, may_spin_);
}

bool Engine::wait(const Operation& operation, Clock::duration limit) {
  ++waiters_;
  drive_until([&] { return operation.is_done(); }, true, limit);
  const bool last = --waiters_ == 0;
  if (unfinished_ > 0) {  // somebody has to take over
    doorbell_.ring();
    if (last && operation.is_done()) wake_progress_thread();
  }
  return operation.is_done();
}

template <class Condition>
void Engine::drive_until(Condition condition, bool is_waiter, Clock::duration limit) {
  const Clock::duration spin = is_waiter ? kWaiterSpin : kProgressSpin;
  Clock::duration patience{};
  if (condition()) return;
  const bool began = try_advance({}, patience);
  if (condition()) return;
  const Clock::time_point start = Clock::now();
  if (began) last_progress_.store(start, std::memory_order_relaxed);
  for (Clock::time_point now = start; !condition() && now - start < limit;) {
    const Clock::duration idle = now - last_progress_.load(std::memory_order_relaxed);
    bool progress = try_advance(idle, patience);
    if (!progress && may_spin_ && idle < spin) {
      relax();
    } else if (!progress && is_waiter && idle < spin) {
      std::this_thread::yield();  // The rank that it waits for may need this very core.
    } else if (!progress) {
      doorbell_.sleep_unless([&] {
        progress = try_advance(idle, patience, true);
        return progress || condition() ? Clock::duration()
                                       : std::min(patience, limit - (now - start));
      });
    }
    now = Clock::now();
    if (progress) last_progress_.store(now, std::memory_order_relaxed);
  }
}

bool Engine::try_advance(Clock::duration idle, Clock::duration& patience, bool then_sleeps) {
  const std::unique_lock lock(drive_mutex_, std::try_to_lock);
  // Whoever holds the lock rings when an operation finishes. It may also just be taking a look.
  patience = 1ms;
  if (!lock) return false;
  if (advance()) return true;
  patience = kLongestSleep;
  for (const auto& group : groups_) patience = std::min(patience, group->patience(idle));
  return then_sleeps && !failure_ && listen();
}

bool Engine::listen() {
  try {
    return std::ranges::any_of(groups_, &Group::listen);
  } catch (const Error& error) {
    fail(error);
    announce();
    return true;
  }
}

bool Engine::advance() {
  bool progress = false;
  if (has_mail_) {
    const std::lock_guard lock(inbox_mutex_);
    taken_.swap(inbox_);
    has_mail_ = false;
    progress = true;
  }
  for (auto& [group, operation] : taken_) group->accept(std::move(operation));
  taken_.clear();
  shared_.is_awaited = waiters_ > 0;
  shared_.is_one_group_busy = std::ranges::count_if(groups_, &Group::is_busy) == 1;
  try {
    for (const auto& group : groups_) progress |= !failure_ && group->advance();
  } catch (const Error& error) {
    fail(error);
  } catch (const std::bad_alloc&) {
    fail(Error("out of memory in the middle of an operation"));
  } catch (const std::exception& error) {
    fail(Error(error.what()));
  }
  if (failure_) fail(*failure_);
  progress |= !shared_.finished.empty();
  announce();
  return progress;
}

std::shared_ptr<GpuAccess> Engine::gpu() {
  const std::lock_guard lock(inbox_mutex_);
  return gpu_;
}

void Engine::fail(const Error& error, std::chrono::seconds pause) {
  if (!failure_) failure_ = error;
  is_broken_ = true;
  std::vector<Nccl*> communicators;
  for (const auto& group : groups_) {
    if (Nccl* nccl = group->give_up_nccl()) communicators.push_back(nccl);
  }
  if (!communicators.empty()) gpu()->abort(communicators, *failure_, pause);
  for (const auto& group : groups_) group->abandon(*failure_);
}

void Engine::announce() {
  if (shared_.finished.empty()) return;
  std::erase_if(groups_, [](const auto& group) { return group->is_closed(); });
  for (const auto& operation : shared_.finished) {
    if (!operation->is_proxy) --unfinished_;
    operation->done.store(true, std::memory_order_release);  // pairs with is_done
  }
  shared_.finished.clear();
  doorbell_.ring();
}

void Engine::keep_moving() {
  const auto wanted = [&] { return unfinished_ > 0 && waiters_ == 0; };
  Clock::duration pause = kLeastPause;
  std::uint64_t operations = 0;
  while (!stopping_) {
    drive_until([&] { return stopping_ || !wanted(); }, false, Clock::duration::max());
    if (unfinished_ > 0) doorbell_.ring();  // a waiter takes over
    std::unique_lock parked(park_mutex_);
    if (unparked_.wait_for(parked, pause, [&] { return stopping_ || wanted(); })) continue;
    parked.unlock();

    const std::unique_lock lock(drive_mutex_, std::try_to_lock);
    if (!lock) continue;
    const bool polls =
        std::ranges::any_of(groups_, [](const auto& group) { return group->needs_poking(); });
    const bool lively = operations != shared_.counters.operations;
    operations = shared_.counters.operations;
    pause = polls && lively ? kLeastPause : std::min(2 * pause, kMostPause);
    poke();
  }
}

void Engine::poke() {
  try {
    for (const auto& group : groups_) {
      if (!failure_) group->poke();
    }
  } catch (const Error& error) {
    fail(error);
    announce();
  }
}

void Engine::wake_progress_thread() {
  // With the lock, the thread is either before its last look at the counters, or asleep.
  {
    const std::lock_guard lock(park_mutex_);
  }
  unparked_.notify_one();
}

void Engine::stop() {
  if (stopping_.exchange(true)) return;
  doorbell_.ring();
  wake_progress_thread();
  give_up(Error("Rondel was shut down before the operation finished"));
  progress_thread_.join();
  if (const std::shared_ptr<GpuAccess> access = gpu()) access->watch.stop();
}

// The GPU's queues are read second: a rank that is seen to have left has no work there any more.
Status Engine::status(double now, bool whole) {
  Status status = status_of_groups(now, whole);
  status.knows_gpu = true;
  if (const std::shared_ptr<GpuAccess> access = gpu())
    std::ranges::move(access->watch.status(now), std::back_inserter(status.queues));
  return status;
}

Status Engine::status_of_groups(double now, bool whole) {
  Status status;
  if (!whole && unfinished_ == 0) return {true, false, {}};
  std::unique_lock lock(drive_mutex_, std::try_to_lock);
  for (int tries = whole ? 20 : 2; !lock && tries > 0 && !lock.try_lock(); --tries) {
    std::this_thread::sleep_for(500us);
  }
  if (!lock) return status;
  status = {!has_mail_, Callers::all_are_blocked(), {}};
  for (const auto& group : groups_) status.queues.push_back(group->status(now, whole));
  lock.unlock();
  doorbell_.ring();  // a driver that found the lock taken may have gone to sleep
  return status;
}

void Engine::give_up(const Error& error, std::chrono::seconds pause) {
  // The thread that drives may be stuck in a call to CUDA or NCCL.
  const auto limit = gpu() ? GpuAccess::deadline(error, pause) : nullptr;
  exclusively([&] {
    fail(error, pause);
    advance();
  });
}

void Engine::set_diagnosis(std::string text) {
  const std::lock_guard lock(inbox_mutex_);
  diagnosis_ = std::move(text);
  diagnosed_at_ = Clock::now();
}

std::string Engine::diagnosis_since(Clock::time_point time) {
  const std::lock_guard lock(inbox_mutex_);
  return diagnosed_at_ >= time ? diagnosis_ : "";
}

std::string Engine::describe(const Operation& operation) {
  return exclusively([&] { return describe_call(operation.call); });
}

std::vector<Span> Engine::trace(bool on) {
  return exclusively([&] {
    is_traced_ = shared_.trace.is_on = on;
    return std::exchange(shared_.trace.spans, {});
  });
}

std::map<std::string, std::uint64_t> Engine::statistics() {
  return exclusively([&] {
    std::map<std::string, std::uint64_t> figures{{"shm_bytes", shared_.traffic.shm_bytes},
                                                 {"network_bytes", shared_.traffic.network_bytes},
                                                 {"nccl_bytes", shared_.traffic.nccl_bytes},
                                                 {"over_nccl", shared_.counters.over_nccl},
                                                 {"staged", shared_.counters.staged},
                                                 {"in_windows", shared_.counters.in_windows},
                                                 {"parts_helped", cpu_.parts_helped()},
                                                 {"operations", shared_.counters.operations},
                                                 {"exchanges", shared_.counters.exchanges},
                                                 {"negotiations", shared_.counters.negotiations}};
    for (const Allreduce* algorithm : allreduces()) figures[std::string(algorithm->name)] = 0;
    figures[std::string(algorithm_name(CollectiveSpec::kVendor))] = 0;
    for (const auto& [name, count] : shared_.counters.allreduces)
      figures[std::string(name)] = count;
    return figures;
  });
}

}  // namespace rondel
