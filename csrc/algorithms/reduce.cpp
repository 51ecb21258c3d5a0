// Reduce up the chain or binary tree that a broadcast goes down. A node adds what its children
// send to its own data, and passes the sum on. So all but the leaves need room for an output.
//
//   chain   rounds n-1, plus the pipeline              sent by each rank at most S
//   tree    rounds floor(log2 n), plus the pipeline    sent by each rank at most S
#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

// Returns how many nodes lie below this one, with itself, and in how many further levels.
std::pair<int, int> subtree(int node, int fanout, int n) {
  if (fanout == 1) return {n - node, n - node - 1};
  int nodes = 0, levels = -1;
  for (int first = node, last = node; first < n; first = 2 * first + 1, last = 2 * last + 2) {
    nodes += std::min(last, n - 1) - first + 1;
    ++levels;
  }
  return {nodes, levels};
}

}  // namespace

Schedule reduce(const Topology& topology, std::uint64_t count, int root, int fanout) {
  const int n = topology.size(), origin = topology.position_of(root);
  const int node = (topology.position() - origin + n) % n, height = subtree(node, fanout, n).second;
  Schedule up{{{count, 0, node > 0 && height == 0 ? kNowhere : 0}}, {}};
  int own = 1;
  // The later child is never the higher one, so its data comes first.
  for (int child = std::min(fanout * (node + 1), n - 1); child > fanout * node; --child) {
    const auto [incoming, round] = subtree(child, fanout, n);
    up.steps.push_back({round, Action::Reduce, topology.rank_at(origin + child), 0, own, incoming});
    own += incoming;
  }
  if (node > 0)
    up.steps.push_back({height, Action::Send, topology.rank_at(origin + (node - 1) / fanout), 0});
  return up;
}

}  // namespace rondel
