// Ring allreduce. The data is cut into n blocks. Each travels round the ring once, gathering every
// rank's contribution, and once more to hand out the result.
//
//   0 -> 1 -> 2 -> 3 -> 0        rounds 2(n-1)        sent by each rank 2S(n-1)/n
#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const int n = topology.size(), me = topology.position();
  const int next = topology.rank_at(me + 1), previous = topology.rank_at(me - 1);
  Schedule ring{consecutive(split(count, n, kGrain)), {}};
  ring.steps.reserve(4 * (n - 1));
  for (int round = 0; round < 2 * (n - 1); ++round) {
    const int out = (me - round + 2 * n) % n, in = (out + n - 1) % n;
    ring.steps.push_back({round, Action::Send, next, out});
    if (round < n - 1) {
      ring.steps.push_back({round, Action::Reduce, previous, in, topology.weight(me, 1),
                            topology.weight(me - round - 1, round + 1)});
    } else {
      ring.steps.push_back({round, Action::Receive, previous, in});
    }
  }
  ring.sort();
  return ring;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  const Wire wire = costs.slowest(topology.host_count());
  const double n = topology.size();
  return 2 * (n - 1) * (wire.latency + bytes / n * wire.per_byte);
}

}  // namespace

const Allreduce kRing{"ring", schedule, seconds};

}  // namespace rondel
