// The texts of errors between ranks. Each names the ranks, both sides, the lines and the remedy,
// and stays short however many ranks there are.
#pragma once

#include <span>

#include "engine/call.hpp"

namespace rondel {

// "rank 3", or "ranks 0-2, 4-7"
std::string rank_list(const std::vector<int>& ranks);

struct Side {
  int rank;
  const Call* call;
  std::string note{};  // shown after the call
};

// `allreduce "loss" at train.py:88`
std::string describe_call(const Call& call);
// Calls that are meant for each other, but differ.
std::string describe_mismatch(std::span<const Side> sides);
// Calls that ranks are blocked in, none of which the others have made.
std::string describe_deadlock(std::span<const Side> sides);
// A call that ranks which have joined cannot answer.
std::string describe_join_refusal(const Call& call, std::span<const Side> joined);
// A call that waits for ranks which have shut down.
std::string describe_departure(const Call& call, std::span<const Side> gone);

}  // namespace rondel
