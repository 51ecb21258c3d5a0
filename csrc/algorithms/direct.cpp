// Direct allreduce. Each rank reduces its own block straight from all others, and hands it to all
// others. It moves a ring's bytes in two rounds, but needs a link to everyone: it suits one host.
//
//   rounds 2        sent by each rank 2S(n-1)/n
#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const int n = topology.size(), me = topology.position();
  Schedule direct{consecutive(split(count, n, kGrain)), {}};
  for (int distance = 1; distance < n; ++distance) {
    const int other = (me + distance) % n, peer = topology.rank_at(other);
    direct.steps.push_back({0, Action::Send, peer, other});
    direct.steps.push_back({0, Action::Reduce, peer, me, distance, 1});
    direct.steps.push_back({1, Action::Send, peer, me});
    direct.steps.push_back({1, Action::Receive, peer, other});
  }
  direct.sort();
  return direct;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  const double n = topology.size(), local = topology.fullest_host_size();
  const Wire wire = costs.slowest(topology.host_count());
  // Each rank of a host sends two blocks to every rank elsewhere, all through one link. That
  // is slowed when several hosts send to it at once, more than a switch buffers.
  const double crowding = bytes > (256 << 10) ? 1.25 : 1;
  const double blocks = topology.host_count() == 1 ? n - 1 : crowding * local * (n - local);
  return 2 * (wire.latency + (n - 2) * wire.gap + blocks * bytes / n * wire.per_byte);
}

}  // namespace

const Allreduce kDirect{"direct", schedule, seconds};

}  // namespace rondel
