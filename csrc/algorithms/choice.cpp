// What `auto` takes.
#include <array>

#include "algorithms/algorithms.hpp"

namespace rondel {

std::span<const Allreduce* const> allreduces() {
  static constexpr std::array kAll{&kRing, &kTree, &kDoubling, &kDirect, &kHierarchical};
  return kAll;
}

const Allreduce& cheapest_allreduce(const Topology& topology, std::uint64_t bytes) {
  // The first wins a tie.
  return **std::ranges::min_element(allreduces(), {}, [&](const Allreduce* algorithm) {
    return algorithm->seconds(topology, kAssumedCosts, double(bytes));
  });
}

}  // namespace rondel
