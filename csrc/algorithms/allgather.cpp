// Allgather round a ring. Each rank starts with its own block, and passes on what it got last.
//
//   rounds n-1        sent by each rank: all blocks but its successor's, S(n-1)/n if they are equal
#include "algorithms/algorithms.hpp"

namespace rondel {

Schedule allgather(const Topology& topology, std::span<const std::uint64_t> counts) {
  const int n = topology.size(), me = topology.position();
  const int next = topology.rank_at(me + 1), previous = topology.rank_at(me - 1);
  Schedule ring{consecutive(counts), {}};
  for (Block& block : ring.blocks) block.input = kNowhere;
  ring.blocks[topology.rank()].input = 0;
  for (int round = 0; round < n - 1; ++round) {
    ring.steps.push_back({round, Action::Send, next, topology.rank_at(me - round)});
    ring.steps.push_back({round, Action::Receive, previous, topology.rank_at(me - round - 1)});
  }
  ring.sort();
  return ring;
}

}  // namespace rondel
