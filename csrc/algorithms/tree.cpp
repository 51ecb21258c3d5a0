// Double binary tree allreduce (Sanders, Speck and Träff). Each half of the data is reduced up a
// tree of its own and broadcast down it. The leaves of one tree are the inner nodes of the other,
// so every rank does about the same work.
//
//         0                 A node's height is its lowest set bit, so odd nodes are leaves.
//         4                 The second tree is the mirror image for even n, and is shifted
//     2       6             by one for odd n.
//   1   3   5   7
//
//   rounds 2 ceil(log2 n), plus the pipeline        sent by each rank at most 2S
#include <bit>

#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

int levels(int n) { return int(std::bit_width(unsigned(n - 1))); }
int height(int node) { return std::countr_zero(unsigned(node)); }

int parent(int node, int n) {
  const int bit = 1 << height(node);
  const int above = (node ^ bit) | (bit << 1);
  return above < n ? above : node ^ bit;
}

std::vector<int> children(int node, int n) {
  std::vector<int> found;
  int reach = (1 << (node == 0 ? levels(n) : height(node))) / 2;
  if (node != 0 && reach > 0) found.push_back(node - reach);
  while (reach > 0 && node + reach >= n) reach /= 2;
  if (reach > 0) found.push_back(node + reach);
  std::ranges::stable_sort(found, {}, height);  // the order in which they are added
  return found;
}

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const int n = topology.size(), me = topology.position(), last = 2 * levels(n) - 1;
  Schedule trees{consecutive(split(count, 2, kGrain)), {}};
  for (const int tree : {0, 1}) {
    const bool mirrored = tree == 1 && n % 2 == 0, shifted = tree == 1 && n % 2 == 1;
    const auto rank = [&](int node) {
      return topology.rank_at(mirrored ? n - 1 - node : node + shifted);
    };
    const int node = mirrored ? n - 1 - me : (me - shifted + n) % n;
    // A subtree is a run of consecutive nodes.
    const auto subtree_weight = [&](int top) {
      const int bit = 1 << height(top), first = top - bit + 1, end = std::min(top + bit, n);
      return topology.weight(mirrored ? n - end : first + shifted, end - first);
    };
    int held = topology.weight(me, 1);
    for (const int child : children(node, n)) {
      const int incoming = subtree_weight(child);
      trees.steps.push_back({height(child), Action::Reduce, rank(child), tree, held, incoming});
      trees.steps.push_back({last - height(child), Action::Send, rank(child), tree});
      held += incoming;
    }
    if (node != 0) {
      trees.steps.push_back({height(node), Action::Send, rank(parent(node, n)), tree});
      trees.steps.push_back({last - height(node), Action::Receive, rank(parent(node, n)), tree});
    }
  }
  trees.sort();
  return trees;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  const Wire wire = costs.slowest(topology.host_count());
  const double hop = wire.latency + std::min(bytes / 2, kChunkBytes) * wire.per_byte;
  // A host with several ranks has up to twice as many tree edges that leave it.
  const double crossings = topology.host_count() > 1 && topology.fullest_host_size() > 1 ? 2 : 1;
  return 2 * levels(topology.size()) * hop + crossings * 2 * bytes * wire.per_byte;
}

}  // namespace

const Allreduce kTree{"tree", schedule, seconds};

}  // namespace rondel
