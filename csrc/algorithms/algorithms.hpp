// Every algorithm, each in a file of its own. With n ranks and S bytes, their files state the cost.
#pragma once

#include <span>
#include <string_view>

#include "algorithms/schedule.hpp"
#include "algorithms/topology.hpp"

namespace rondel {

struct Allreduce {
  std::string_view name;
  Schedule (*schedule)(const Topology&, std::uint64_t count);
  double (*seconds)(const Topology&, const CostModel&, double bytes);
};

extern const Allreduce kRing, kTree, kDoubling, kDirect, kHierarchical, kServers;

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
