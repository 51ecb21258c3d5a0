// How long an allreduce would take on a network that is not at hand, from its real schedules.
#pragma once

#include "algorithms/algorithms.hpp"

namespace rondel {

// Every rank's messages are played round by round. The time is the longer of two: the slowest chain
// of first slices, and the busiest link's bytes behind the longest chain of latencies. A host has
// one link to a switch that never limits, and adding takes no time. The elements have four bytes.
double simulate(const Allreduce& algorithm, const std::vector<int>& hosts, const CostModel& costs,
                std::uint64_t bytes);

}  // namespace rondel
