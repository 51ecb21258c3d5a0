// Reduce-scatter by pairwise exchange. In round k a rank sends the rank k+1 ahead that rank's
// block, and adds what comes from k+1 behind to its own. It moves as many bytes as a ring, but no
// partial sum passes through a rank, so the input stays untouched with no copy of it.
//
//   rounds n-1        sent by each rank: all blocks but its own, S(n-1)/n if they are equal
#include "algorithms/algorithms.hpp"

namespace rondel {

Schedule reduce_scatter(const Topology& topology, std::span<const std::uint64_t> counts) {
  const int n = topology.size(), me = topology.position();
  Schedule pairs{consecutive(counts), {}};
  for (Block& block : pairs.blocks) block.output = kNowhere;
  pairs.blocks[topology.rank()].output = 0;
  for (int round = 0; round < n - 1; ++round) {
    const int ahead = topology.rank_at(me + round + 1), behind = topology.rank_at(me - round - 1);
    pairs.steps.push_back({round, Action::Send, ahead, ahead});
    pairs.steps.push_back({round, Action::Reduce, behind, topology.rank(), round + 1, 1});
  }
  pairs.sort();
  return pairs;
}

}  // namespace rondel
