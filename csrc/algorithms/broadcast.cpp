// Broadcast down a pipelined chain or binary tree. Counting from the root, node i passes the data
// on to nodes fanout * i + 1 and up.
//
//   chain   rounds n-1, plus the pipeline              sent by each rank at most S
//   tree    rounds floor(log2 n), plus the pipeline    sent by each rank at most 2S
#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

int depth(int node, int fanout) {
  if (fanout == 1) return node;
  int steps = 0;
  for (; node > 0; node = (node - 1) / fanout) ++steps;
  return steps;
}

}  // namespace

Schedule broadcast(const Topology& topology, std::uint64_t count, int root, int fanout) {
  const int n = topology.size(), origin = topology.position_of(root);
  const int node = (topology.position() - origin + n) % n, round = depth(node, fanout);
  Schedule down{{{count, node == 0 ? 0 : kNowhere, 0}}, {}};
  if (node > 0) {
    const int parent = topology.rank_at(origin + (node - 1) / fanout);
    down.steps.push_back({round - 1, Action::Receive, parent, 0});
  }
  for (int child = fanout * node + 1; child <= fanout * (node + 1) && child < n; ++child) {
    down.steps.push_back({round, Action::Send, topology.rank_at(origin + child), 0});
  }
  return down;
}

int cheapest_fanout(const Topology& topology, std::uint64_t bytes) {
  const Wire wire = topology.costs().slowest(topology.host_count());
  const double chunk = std::min(double(bytes), kChunkBytes);
  const auto seconds = [&](int fanout) {
    const double hop = wire.latency + fanout * chunk * wire.per_byte;
    return depth(topology.size() - 1, fanout) * hop +
           fanout * (double(bytes) - chunk) * wire.per_byte;
  };
  return seconds(2) < seconds(1) ? 2 : 1;
}

}  // namespace rondel
