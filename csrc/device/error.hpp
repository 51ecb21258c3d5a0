// The one exception of the core. It lives in the lowest layer so that every layer can throw it.
#pragma once

#include <stdexcept>
#include <string>

namespace rondel {

// Each cause has a Python class of its own.
enum class Cause {
  Failure,   // RondelError: a library or the system failed
  Mismatch,  // MismatchError: ranks disagree
  Peer,      // PeerError: another rank is gone
  Stall,     // StallError: another rank is later than the user allows
  Usage,     // ValueError: the call cannot be served as it was made
};

inline const char* class_of(Cause cause) {
  constexpr const char* kNames[] = {"RondelError", "MismatchError", "PeerError", "StallError",
                                    "ValueError"};
  return kNames[int(cause)];
}

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Cause cause = Cause::Failure, int exit_status = 0)
      : std::runtime_error(message), cause_(cause), exit_status_(exit_status) {}

  Cause cause() const { return cause_; }
  // Returns the status with which the missing peer's program has failed, or 0.
  int exit_status() const { return exit_status_; }

 private:
  Cause cause_;
  int exit_status_;
};

}  // namespace rondel
