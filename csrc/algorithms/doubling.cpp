// Recursive doubling. In round k each rank swaps all that it has with the rank 2^k away, and both
// add. With no data it is the barrier, and it carries every operation's signature.
//
// If n is not a power of two, the first ranks pair up: one of each pair hands in its data
// beforehand, sits out, and gets the result afterwards.
//
//   rounds log2 n, or floor(log2 n) + 2        sent by each rank about S log2 n
#include <bit>

#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const int n = topology.size(), me = topology.position();
  const int players = int(std::bit_floor(unsigned(n))), pairs = n - players;
  const auto position = [&](int player) { return player + std::min(player, pairs); };
  // How many ranks the aligned run of `width` players round this one stands for.
  const auto weight = [&](int player, int width) {
    const int first = player & ~(width - 1);
    return topology.weight(position(first), position(first + width) - position(first));
  };
  const int last = std::countr_zero(unsigned(players)) + 1;
  const bool paired = me < 2 * pairs;
  const int partner = topology.rank_at(me ^ 1);

  Schedule doubling{{{count, 0, 0}}, {}};
  if (paired && me % 2 == 1) {
    doubling.steps = {{0, Action::Send, partner, 0}, {last, Action::Receive, partner, 0}};
    return doubling;
  }
  const int player = paired ? me / 2 : me - pairs;
  if (paired)
    doubling.steps.push_back(
        {0, Action::Reduce, partner, 0, topology.weight(me, 1), topology.weight(me + 1, 1)});
  for (int width = 1, round = pairs > 0; width < players; width *= 2, ++round) {
    const int other = player ^ width, peer = topology.rank_at(position(other));
    doubling.steps.push_back({round, Action::Send, peer, 0});
    doubling.steps.push_back(
        {round, Action::Reduce, peer, 0, weight(player, width), weight(other, width)});
  }
  if (paired) doubling.steps.push_back({last, Action::Send, partner, 0});
  return doubling;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  const Wire wire = costs.slowest(topology.host_count());
  const unsigned n = topology.size();
  const int rounds = int(std::bit_width(n)) + (std::has_single_bit(n) ? -1 : 1);
  // Every rank of a host uses its link at once, and each adds all of the data, not a share.
  const double sharing = topology.host_count() > 1 ? topology.fullest_host_size() : 1;
  // For two ranks of one host that is no more than the ring's second copy.
  const double adding = n == 2 && topology.host_count() == 1 ? 1 : 1.05;
  return rounds * (wire.latency + sharing * adding * bytes * wire.per_byte);
}

}  // namespace

const Allreduce kDoubling{"doubling", schedule, seconds};

}  // namespace rondel
