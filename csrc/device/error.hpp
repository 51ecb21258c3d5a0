// The one exception of the core. It lives in the lowest layer so that every layer can throw it.
#pragma once

#include <optional>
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

// A peer that has left the job without making a call.
struct MissingPeer {
  int rank;         // in the world
  int exit_status;  // with which its program has failed, or 0
};

class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, Cause cause = Cause::Failure,
                 std::optional<MissingPeer> missing = {})
      : std::runtime_error(message), cause_(cause), missing_(missing) {}

  Cause cause() const { return cause_; }
  const std::optional<MissingPeer>& missing() const { return missing_; }

 private:
  Cause cause_;
  std::optional<MissingPeer> missing_;
};

}  // namespace rondel
