// Hierarchical allreduce: reduce within each host, run another allreduce between the hosts, and
// hand out the result within each host. That other is the cheapest of ring, tree and doubling.
//
//   lane 0   a0 -- b0 -- c0     The data is cut into as many lanes as the fullest host has ranks.
//   lane 1   a1 -- b1 -- c0     On each host one rank carries a lane; on a smaller host, several.
//
// A block is reduced within the host just before its first round between hosts, and handed out just
// after its last, so the host's work hides behind the network's.
//
//   rounds those between h hosts, plus 2        sent by each host 2S(h-1)/h, with a ring
#include <array>

#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

// The lanes share each host's link, so together they cost what all of the data would in one.
const Allreduce& between(const Topology& hosts, const CostModel& costs, double bytes) {
  const std::array candidates{&kRing, &kTree, &kDoubling};
  return **std::ranges::min_element(candidates, {}, [&](const Allreduce* algorithm) {
    return algorithm->seconds(hosts, costs, bytes);
  });
}

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const Topology hosts = topology.of_hosts();
  // A schedule knows no dtype, so it chooses as for float32.
  const Allreduce& algorithm = between(hosts, topology.costs(), 4.0 * double(count));
  const int lanes = topology.fullest_host_size(), host = hosts.rank(), me = topology.rank();
  const auto carrier = [&](int on, int lane) {
    return topology.rank_on(on, lane * topology.host_size(on) / lanes);
  };

  Schedule all;
  std::uint64_t offset = 0;
  int lane = 0;
  for (const std::uint64_t length : split(count, lanes, kGrain)) {
    const Schedule outer = algorithm.schedule(hosts, length);
    const int first = int(all.blocks.size()), own = carrier(host, lane);
    std::vector<int> enters(outer.blocks.size(), -1), leaves(outer.blocks.size(), 1);
    for (const Step& step : outer.steps) {
      if (enters[step.block] < 0) enters[step.block] = step.round;
      if (step.action != Action::Send) leaves[step.block] = step.round + 2;
    }
    for (const Block& part : outer.blocks) {
      const int block = int(all.blocks.size());
      const int in = std::max(enters[block - first], 0), out = leaves[block - first];
      all.blocks.push_back({part.count, offset + part.input, offset + part.output});
      if (own != me) {
        all.steps.push_back({in, Action::Send, own, block});
        all.steps.push_back({out, Action::Receive, own, block});
        continue;
      }
      for (int local = 0, held = 1; local < topology.local_size(); ++local) {
        const int peer = topology.rank_on(host, local);
        if (peer == me) continue;
        all.steps.push_back({in, Action::Reduce, peer, block, held++, 1});
        all.steps.push_back({out, Action::Send, peer, block});
      }
    }
    for (Step step : own == me ? std::span(outer.steps) : std::span<const Step>()) {
      step.round += 1;
      step.peer = carrier(step.peer, lane);
      step.block += first;
      all.steps.push_back(step);
    }
    offset += length;
    ++lane;
  }
  all.sort();
  return all;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  if (topology.host_count() == 1) return kDirect.seconds(topology, costs, bytes);
  const Topology hosts = topology.of_hosts();
  const double local = topology.fullest_host_size();
  const Wire& wire = costs.within;
  const double across = between(hosts, topology.costs(), bytes).seconds(hosts, costs, bytes);
  const double within = 2 * bytes * (local - 1) / local * wire.per_byte;
  const double first_slices = std::min(within, 2 * (local - 1) * kChunkBytes * wire.per_byte);
  const double ends = 2 * (wire.latency + (local - 1) * wire.gap) + first_slices;
  return ends + std::max(across, within);
}

}  // namespace

const Allreduce kHierarchical{"hierarchical", schedule, seconds};

}  // namespace rondel
