// What the timeline shows of an operation.
#pragma once

#include "engine/operation.hpp"

namespace rondel {

struct Span {
  Call call;
  std::uint64_t group;
  std::uint64_t sequence;  // its place among the group's operations, which is the same on all ranks
  bool is_proxy;
  // When the call was made, last offered to the other ranks, agreed on, and done.
  Clock::time_point accepted, offered, agreed, finished;
  Clock::time_point awaited;  // when a thread blocked on it, if one did before it was done
};

struct Trace {
  bool is_on = false;
  std::vector<Span> spans;
};

}  // namespace rondel
