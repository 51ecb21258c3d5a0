// What watchdogs send each other.
#pragma once

#include <span>

#include "device/error.hpp"
#include "engine/status.hpp"

namespace rondel {

struct ControlMessage {
  static constexpr std::size_t kMostBytes = 64 << 10;

  enum class Topic : int {
    Question,  // `flag`: send your Python stack too; `text`: a diagnosis, if a wait is near its
               // limit
    Answer,    // `status`, and in `text` the stack once it has been taken
    Verdict,   // the job fails with `cause` and `text`
    Claim,     // this rank has an uncaught exception
    Ruling,    // `flag`: yours was the first, so print it
    Summons,   // `text` is for the program's background thread, which is to join a call
  };

  Topic topic;
  int sender = 0;
  bool flag = false;
  Cause cause = Cause::Failure;
  std::string text{};
  Status status{};

  // A status that would not fit becomes unknown.
  std::vector<std::byte> encode() const;
  static ControlMessage decode(std::span<const std::byte> bytes, int ranks);
};

}  // namespace rondel
