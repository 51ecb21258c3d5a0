// Dials and accepts connections, and lets only those through that have proved the job's secret.
//
// A stranger costs one handshake's fixed buffer for a few seconds. When too many are waiting, the
// oldest is dropped, and a rank that is dropped with them dials again.
#pragma once

#include <list>
#include <vector>

#include "transport/tcp/handshake.hpp"

namespace rondel::tcp {

class Switchboard {
 public:
  struct Outcome {
    Errand errand;
    Socket socket;
    std::string problem{};  // why there is no socket
  };

  // A rank that only dials has no listener.
  Switchboard(std::string secret, int rank, int ranks, Socket listener);

  void dial(Errand errand, Endpoint endpoint);
  // Call this when `descriptor` is readable, and at `deadline`.
  std::vector<Outcome> advance();
  int descriptor() const { return epoll_.descriptor(); }
  Clock::time_point deadline() const;

 private:
  struct Attempt {
    std::optional<Handshake> handshake;  // none between two tries
    Clock::time_point deadline;          // to drop an accepted connection, or to dial again
    Errand errand{};                     // the rest is the dialler's
    Endpoint endpoint{};
    int failures = 0;
  };
  using Attempts = std::list<Attempt>;

  void accept_some(Clock::time_point now);
  void watch(const Attempt& attempt);
  void hang_up(Attempt& attempt);
  bool advance_accepted(Attempt& attempt, std::vector<Outcome>& outcomes);
  bool advance_dialled(Attempt& attempt, std::vector<Outcome>& outcomes);
  Outcome connected(Attempt& attempt);

  const std::string secret_;
  const int rank_, ranks_;
  const Socket listener_;
  const Epoll epoll_;
  Attempts accepted_, dialled_;
  Clock::time_point listens_again_ = Clock::time_point::max();
  int pauses_ = 0;  // of the listener, in a row
};

}  // namespace rondel::tcp
