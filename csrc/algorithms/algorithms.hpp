// Every algorithm, each in a file of its own. With n ranks and S bytes, their files state the cost.
#pragma once

#include <span>
#include <string_view>

#include "algorithms/schedule.hpp"
#include "algorithms/topology.hpp"

namespace rondel {

// The cost model, in seconds: a message of b bytes takes latency + b * per_byte, and each further
// one that a rank sends at the same time a gap more. A pipeline fills one chunk at a time.
struct Wire {
  double latency, gap, per_byte;
};

constexpr double kChunkBytes = 60 << 10;

struct CostModel {
  Wire within, across;  // hosts; the ranks of one share its link to the others

  Wire slowest(const Topology& topology) const {
    return topology.host_count() == 1 ? within : across;
  }
};

// Shared memory and 10 Gbit/s Ethernet. It is a constant, never a measurement: a choice that
// followed live timings would change the order of additions from run to run.
constexpr CostModel kAssumedCosts{{1e-6, 0.5e-6, 1 / 5e9}, {25e-6, 10e-6, 1 / 1.25e9}};

struct Allreduce {
  std::string_view name;
  Schedule (*schedule)(const Topology&, std::uint64_t count);
  double (*seconds)(const Topology&, const CostModel&, double bytes);
};

extern const Allreduce kRing, kTree, kDoubling, kDirect, kHierarchical;

std::span<const Allreduce* const> allreduces();
const Allreduce& cheapest_allreduce(const Topology& topology, std::uint64_t bytes);

// `fanout` is 1 for a chain and 2 for a binary tree.
Schedule broadcast(const Topology& topology, std::uint64_t count, int root, int fanout);
Schedule reduce(const Topology& topology, std::uint64_t count, int root, int fanout);
int cheapest_fanout(const Topology& topology, std::uint64_t bytes);

// counts[r] is what rank r gives, or gets.
Schedule allgather(const Topology& topology, std::span<const std::uint64_t> counts);
Schedule reduce_scatter(const Topology& topology, std::span<const std::uint64_t> counts);
// The same in place. Reducing may leave partial results in the shares of other ranks.
Schedule gather_shares(const Topology& topology, std::span<const std::uint64_t> counts);
Schedule reduce_shares(const Topology& topology, std::span<const std::uint64_t> counts);
// What this rank sends to each rank, and what it gets from each.
Schedule alltoall(const Topology& topology, std::span<const std::uint64_t> sent,
                  std::span<const std::uint64_t> received);

}  // namespace rondel
