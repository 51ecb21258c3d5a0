// What `auto` takes.
#include <array>

#include "algorithms/algorithms.hpp"

namespace rondel {

Network assumed_network(const Topology& topology) {
  constexpr Network kSharedMemory{1e-6, 1 / 5e9, 128 << 10};
  constexpr Network kEthernet{25e-6, 1 / 1.25e9, 128 << 10};
  return topology.host_count() == 1 ? kSharedMemory : kEthernet;
}

std::span<const Allreduce* const> allreduces() {
  static constexpr std::array kAll{&kRing, &kTree, &kDoubling};  // the first wins a tie
  return kAll;
}

const Allreduce& cheapest_allreduce(const Topology& topology, std::uint64_t bytes) {
  const Network network = assumed_network(topology);
  return **std::ranges::min_element(allreduces(), {}, [&](const Allreduce* algorithm) {
    return algorithm->seconds(topology, network, double(bytes));
  });
}

}  // namespace rondel
