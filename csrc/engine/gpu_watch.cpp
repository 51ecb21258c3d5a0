#include "engine/gpu_watch.hpp"

#include "device/thread.hpp"

namespace rondel {

GpuWatch::GpuWatch(Gpu& gpu)
    : gpu_(gpu), thread_(start_thread("rondel-gpu", [this] { keep_looking(); })) {}

void GpuWatch::stop() {
  if (const std::lock_guard lock(mutex_); std::exchange(stopping_, true)) return;
  stopped_.notify_one();
  thread_.join();
}

GpuWatch::Ticket GpuWatch::open(const Call& call, std::uint64_t group, Event input_ready) {
  const std::lock_guard lock(mutex_);
  queued_.push_back({call, group, std::move(input_ready)});
  return first_ticket_ + queued_.size() - 1;
}

GpuWatch::Result GpuWatch::close(Ticket ticket, Event ready) {
  const std::lock_guard lock(mutex_);
  return queued_[ticket - first_ticket_].result.emplace(Result{std::move(ready), ++results_});
}

std::uint64_t GpuWatch::first_unready() {
  std::unique_lock lock(mutex_);
  std::uint64_t first = results_ + 1;
  const std::deque<Queued> queued = queued_;
  lock.unlock();
  for (const Queued& entry : queued) {
    const std::optional<Result>& result = entry.result;
    if (result && result->number < first && result->ready && gpu_.is_pending(result->ready))
      first = result->number;
  }
  return first;
}

void GpuWatch::follow(Replayed operation) {
  const std::lock_guard lock(mutex_);
  followed_.push_back({std::move(operation)});
}

bool GpuWatch::has_graph(std::optional<std::uint64_t> group) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(followed_, [&](const Followed& entry) {
    return entry.graph->is_alive && entry.group == group.value_or(entry.group);
  });
}

void GpuWatch::forget(std::uint64_t group) {
  const std::lock_guard lock(mutex_);
  begun_.erase(group);
  replayed_.erase(group);
  std::erase_if(followed_, [&](const Followed& entry) { return entry.group == group; });
  for (Queued& entry : queued_) {
    if (entry.group == group) entry.group.reset();
  }
}

void GpuWatch::keep_looking() {
  std::unique_lock lock(mutex_);
  while (!stopped_.wait_for(lock, std::chrono::milliseconds(100), [&] { return stopping_; })) {
    while (!queued_.empty() && retire_front(lock)) {
    }
    std::erase_if(followed_, [&](const Followed& entry) {
      if (entry.graph->is_alive) return false;
      replayed_[entry.group] += *entry.begun;
      return true;
    });
  }
}

// The GPU runs operations in order, so only the first can be the one that it is stuck in.
bool GpuWatch::retire_front(std::unique_lock<std::mutex>& lock) {
  Queued& front = queued_.front();  // only this thread removes it
  const std::optional<Result> result = front.result;
  lock.unlock();
  const auto is_reached = [&](const Event& event) { return !event || !gpu_.is_pending(event); };
  const bool is_over = result && is_reached(result->ready);
  const bool has_begun = is_over || front.has_begun || is_reached(front.input_ready);
  lock.lock();
  if (has_begun && !std::exchange(front.has_begun, true) && front.group) ++begun_[*front.group];
  if (!is_over) return false;
  queued_.pop_front();
  ++first_ticket_;
  return true;
}

std::vector<Status::Queue> GpuWatch::status(double now) {
  const std::lock_guard lock(mutex_);
  std::vector<Status::Queue> queues;
  const auto queue_of = [&](std::uint64_t group, Status::Stage stage) -> Status::Queue& {
    for (Status::Queue& queue : queues) {
      if (queue.group == group && queue.stage == stage) return queue;
    }
    return queues.emplace_back(Status::Queue{.group = group, .stage = stage});
  };
  for (const auto& [group, count] : begun_) queue_of(group, Status::Stage::Gpu).sequence = count;
  if (!queued_.empty() && queued_.front().group) {
    Queued& front = queued_.front();
    front.first_since = front.first_since.value_or(now);
    queue_of(*front.group, Status::Stage::Gpu)
        .add_wait({front.call, now - *front.first_since, false, front.has_begun});
  }

  for (const auto& [group, count] : replayed_)
    queue_of(group, Status::Stage::Replay).sequence = count;
  for (Followed& entry : followed_) {
    Status::Queue& queue = queue_of(entry.group, Status::Stage::Replay);
    const std::uint64_t begun = *entry.begun;
    queue.sequence += begun;
    if (*entry.finished >= begun) continue;
    if (std::exchange(entry.replay, begun) != begun) entry.since = now;
    queue.add_wait({entry.call, now - entry.since, false, true});
  }
  return queues;
}

}  // namespace rondel
