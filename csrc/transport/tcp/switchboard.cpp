#include "transport/tcp/switchboard.hpp"

#include <algorithm>
#include <cerrno>

namespace rondel::tcp {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kTimeToProve = 5s, kPauseOfListener = 100ms;
constexpr Clock::duration kLeastRedialPause = 10ms, kMostRedialPause = 1s;
constexpr std::size_t kMostStrangers = 256;
// Tries are counted and not timed, so that a job may be suspended in the middle of a handshake.
constexpr int kMostTries = 60, kMostPauses = 50;

// A link may come back, and an acceptor may have dropped this rank among strangers.
bool may_pass(const Broken& broken) {
  return broken.number != ECONNREFUSED && broken.number != ETIMEDOUT &&
         broken.number != Handshake::kStranger;
}

}  // namespace

Switchboard::Switchboard(std::string secret, int rank, int ranks, Socket listener)
    : secret_(std::move(secret)), rank_(rank), ranks_(ranks), listener_(std::move(listener)) {
  if (listener_) epoll_.watch(listener_.descriptor(), EPOLLIN, listener_.descriptor());
}

void Switchboard::dial(Errand errand, Endpoint endpoint) {
  dialled_.push_back({std::nullopt, Clock::now(), errand, std::move(endpoint)});
}

std::vector<Switchboard::Outcome> Switchboard::advance() {
  epoll_event room[64];
  const std::span<epoll_event> events = epoll_.wait(room, 0s);
  const auto is_ready = [&](const Socket& socket) {
    return std::ranges::any_of(
        events, [&](const epoll_event& event) { return event.data.fd == socket.descriptor(); });
  };
  const Clock::time_point now = Clock::now();
  const auto is_due = [&](const Attempt& attempt) {
    return now >= attempt.deadline || (attempt.handshake && is_ready(attempt.handshake->socket));
  };
  std::vector<Outcome> outcomes;
  accepted_.remove_if([&](Attempt& one) { return is_due(one) && advance_accepted(one, outcomes); });
  dialled_.remove_if([&](Attempt& one) { return is_due(one) && advance_dialled(one, outcomes); });
  if (now >= listens_again_) {
    listens_again_ = Clock::time_point::max();
    epoll_.watch(listener_.descriptor(), EPOLLIN, listener_.descriptor());
  }
  if (is_ready(listener_)) accept_some(now);
  return outcomes;
}

Clock::time_point Switchboard::deadline() const {
  Clock::time_point first = listens_again_;
  if (!accepted_.empty()) first = std::min(first, accepted_.front().deadline);
  for (const Attempt& attempt : dialled_) first = std::min(first, attempt.deadline);
  return first;
}

void Switchboard::accept_some(Clock::time_point now) {
  const auto drop_oldest = [&] {
    hang_up(accepted_.front());
    accepted_.pop_front();
  };
  for (int count = 0; count < 16; ++count) {
    Socket socket;
    try {
      if (!(socket = listener_.accept())) return;
      pauses_ = 0;
    } catch (const Broken& broken) {  // Descriptors have run out, and the listener stays readable.
      if (!accepted_.empty()) return drop_oldest();
      if (++pauses_ == kMostPauses) {
        throw std::runtime_error(std::string("it cannot accept a connection: ") + broken.what() +
                                 ". Raise `ulimit -n`");
      }
      epoll_.forget(listener_.descriptor());
      listens_again_ = now + kPauseOfListener;
      return;
    }
    if (accepted_.size() >= kMostStrangers + ranks_) drop_oldest();
    try {
      accepted_.push_back({Handshake::accept(std::move(socket), rank_), now + kTimeToProve});
      watch(accepted_.back());
    } catch (const Broken&) {  // The other end has gone already.
    }
  }
}

// Both of these functions return whether the attempt is over.
bool Switchboard::advance_accepted(Attempt& attempt, std::vector<Outcome>& outcomes) {
  try {
    if (attempt.handshake->advance(secret_)) {
      const Errand& errand = attempt.handshake->errand();
      if (errand.kind < Errand::Kind::Probe && 0 <= errand.from && errand.from < ranks_)
        outcomes.push_back(connected(attempt));
    } else if (Clock::now() < attempt.deadline) {
      return false;
    }
  } catch (const Broken&) {  // Nobody is known to be at the other end, so nobody has failed.
  }
  hang_up(attempt);
  return true;
}

bool Switchboard::advance_dialled(Attempt& attempt, std::vector<Outcome>& outcomes) {
  try {
    if (!attempt.handshake) {
      attempt.handshake = Handshake::dial(attempt.endpoint, attempt.errand);
      attempt.deadline = Clock::time_point::max();
      watch(attempt);
    }
    if (!attempt.handshake->advance(secret_)) return false;
    outcomes.push_back(connected(attempt));
  } catch (const Broken& broken) {
    hang_up(attempt);
    if (may_pass(broken) && ++attempt.failures < kMostTries) {
      const Clock::duration pause = kLeastRedialPause * (1 << std::min(attempt.failures - 1, 10));
      attempt.deadline = Clock::now() + std::min(pause, kMostRedialPause);
      return false;
    }
    outcomes.push_back(
        {attempt.errand, {}, "cannot connect to " + attempt.endpoint.text + ": " + broken.what()});
  }
  return true;
}

void Switchboard::watch(const Attempt& attempt) {
  const int descriptor = attempt.handshake->socket.descriptor();
  epoll_.watch(descriptor, EPOLLIN, descriptor);
}

// A child that is being started may hold the socket, and closing would then leave it in the epoll.
void Switchboard::hang_up(Attempt& attempt) {
  if (attempt.handshake) epoll_.forget(attempt.handshake->socket.descriptor());
  attempt.handshake.reset();
}

Switchboard::Outcome Switchboard::connected(Attempt& attempt) {
  epoll_.forget(attempt.handshake->socket.descriptor());
  return {attempt.handshake->errand(), std::move(attempt.handshake->socket)};
}

}  // namespace rondel::tcp
