// Alltoall by pairwise exchange. In round k a rank sends to the rank k+1 ahead, and receives from
// the one k+1 behind. Block r is what goes to rank r, and block n+r what comes from it.
//
//   rounds n-1        sent by each rank: all blocks but its own, S(n-1)/n if they are equal
#include "algorithms/algorithms.hpp"

namespace rondel {

Schedule alltoall(const Topology& topology, std::span<const std::uint64_t> sent,
                  std::span<const std::uint64_t> received) {
  const int n = topology.size(), me = topology.position();
  Schedule pairs{consecutive(sent), {}};
  for (Block& block : pairs.blocks) block.output = kNowhere;
  for (const Block& block : consecutive(received)) {
    pairs.blocks.push_back({block.count, kNowhere, block.output});
  }
  pairs.blocks[topology.rank()].output = pairs.blocks[n + topology.rank()].output;
  for (int round = 0; round < n - 1; ++round) {
    const int ahead = topology.rank_at(me + round + 1), behind = topology.rank_at(me - round - 1);
    pairs.steps.push_back({round, Action::Send, ahead, ahead});
    pairs.steps.push_back({round, Action::Receive, behind, n + behind});
  }
  return pairs;
}

}  // namespace rondel
