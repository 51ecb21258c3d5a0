// What `auto` takes.
#include <array>

#include "algorithms/algorithms.hpp"

namespace rondel {

std::span<const Allreduce* const> allreduces() {
  static constexpr std::array kAll{&kRing, &kTree, &kDoubling, &kDirect, &kHierarchical, &kServers};
  return kAll;
}

const Allreduce& cheapest_allreduce(const Topology& topology, std::uint64_t bytes) {
  if (const Tuning* tuning = topology.tuning(); tuning && tuning->ranks == topology.size()) {
    const Allreduce* measured = nullptr;
    for (const auto& [least_bytes, algorithm] : tuning->winners)
      measured = least_bytes <= bytes ? algorithm : measured;
    if (measured && (measured != &kServers || topology.servers() > 0)) return *measured;
  }
  // The first wins a tie.
  return **std::ranges::min_element(allreduces(), {}, [&](const Allreduce* algorithm) {
    return algorithm->seconds(topology, topology.costs(), double(bytes));
  });
}

}  // namespace rondel
