#include "watchdog/watchdog.hpp"

#include <unistd.h>

#include <bit>
#include <cstdio>

#include "device/thread.hpp"

namespace rondel {
namespace {

using namespace std::chrono_literals;
using Topic = ControlMessage::Topic;

constexpr Clock::duration kTick = 40ms, kRulingTime = 2s;
constexpr double kLongestTick = 0.5, kLookPeriod = 0.1;

}  // namespace

Watchdog::Watchdog(std::shared_ptr<Engine> engine, std::unique_ptr<ControlChannel> channel,
                   int rank, std::vector<std::string> hostnames, Limits limits,
                   TakeStack take_stack)
    : engine_(std::move(engine)),
      channel_(std::move(channel)),
      rank_(rank),
      hostnames_(std::move(hostnames)),
      limits_(limits),
      take_stack_(std::move(take_stack)) {
  thread_ = start_thread("rondel-watchdog", [this] {
    try {
      keep_watch();
    } catch (const std::exception& error) {
      engine_->give_up(Error(std::string("the watchdog failed: ") + error.what()));
    }
  });
}

void Watchdog::stop() {
  if (const std::lock_guard lock(mutex_); std::exchange(stopping_, true)) return;
  changed_.notify_all();
  thread_.join();
  take_stack_ = nullptr;
}

bool Watchdog::is_first_to_fail() {
  std::unique_lock lock(mutex_);
  wants_ruling_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kRulingTime, [&] { return ruling_ || stopping_; });
  return ruling_.value_or(true);
}

void Watchdog::summon(int rank, std::string text) {
  const std::lock_guard lock(mutex_);
  summons_.emplace_back(rank, std::move(text));
  changed_.notify_all();
}

void Watchdog::keep_watch() {
  for (Clock::time_point before = Clock::now();;) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kTick, [&] { return stopping_ || wants_ruling_ || !summons_.empty(); });
    if (stopping_) return;
    const bool claims = std::exchange(wants_ruling_, false);
    const auto summons = std::exchange(summons_, {});
    lock.unlock();
    for (const auto& [rank, text] : summons)
      channel_->send(rank, {.topic = Topic::Summons, .text = text});

    const Clock::time_point time = Clock::now();
    now_ += std::min(std::chrono::duration<double>(time - std::exchange(before, time)).count(),
                     kLongestTick);
    // The network may need several polls to deliver one message.
    for (int misses = 0; misses < 3; ++misses) {
      for (std::optional<ControlMessage> message; (message = channel_->receive()); misses = 0)
        handle(std::move(*message));
    }
    while (claims && arbiter_ < rank_ && channel_->is_lost(arbiter_)) ++arbiter_;
    if (claims) channel_->send(arbiter_, {Topic::Claim});
    if (now_ >= next_look_ && !has_verdict_) probe_if_waiting();
    channel_->retire_sends();
  }
}

void Watchdog::handle(ControlMessage message) {
  switch (message.topic) {
    case Topic::Question:
      if (message.sender < rank_) deferring_until_ = now_ + 4 * period();
      if (!message.text.empty()) engine_->set_diagnosis(std::move(message.text));
      return channel_->send(message.sender, {.topic = Topic::Answer,
                                             .text = message.flag ? take_stack_() : "",
                                             .status = engine_->status(now_, true)});
    case Topic::Answer:
      if (probe_) probe_->take(std::move(message));
      return;
    case Topic::Verdict:
      arbiter_ =
          std::exchange(has_verdict_, true) ? std::min(arbiter_, message.sender) : message.sender;
      return engine_->give_up(Error(message.text, message.cause),
                              message.sender == rank_ ? 0s : 2s);
    case Topic::Claim:
      return channel_->send(message.sender,
                            {.topic = Topic::Ruling, .flag = !std::exchange(has_ruled_, true)});
    case Topic::Summons:
      if (summons_pipe_ >= 0 && write(summons_pipe_, message.text.data(), message.text.size()) < 0)
        throw Error("a summons from another rank could not be passed on");
      return;
    case Topic::Ruling:
      const std::lock_guard lock(mutex_);
      ruling_ = message.flag;
      return changed_.notify_all();
  }
}

void Watchdog::probe_if_waiting() {
  next_look_ = now_ + kLookPeriod;
  const int ranks = int(hostnames_.size());
  const Status own = engine_->status(now_, false);
  if (!own.is_known && own.longest_wait() == 0) return;
  // Lower ranks begin sooner, so that few ever have to. Each that does connects to all others.
  const double patience =
      std::min({1.0, limits_.warning / 2, limits_.timeout / 4, own.shortest_limit() / 8}) *
      (1 + 0.2 * std::bit_width(unsigned(rank_)));
  if (own.longest_wait() < patience || now_ < deferring_until_) return probe_.reset();
  if (now_ < next_questions_) return;
  next_questions_ = now_ + period();

  if (!probe_) probe_.emplace(rank_, hostnames_, limits_);
  const DeadlockProbe::Outcome outcome = probe_->conclude(now_);
  std::fputs(outcome.warning.c_str(), stderr);
  for (int rank = 0; rank < ranks; ++rank) {
    if (const std::optional<Error>& error = outcome.failure) {
      channel_->send(rank,
                     {.topic = Topic::Verdict, .cause = error->cause(), .text = error->what()});
    } else if (const std::optional<ControlMessage> question = probe_->question(rank, now_)) {
      channel_->send(rank, *question);
    }
  }
}

}  // namespace rondel
