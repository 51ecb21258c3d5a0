// Allreduce through summation servers, as in BytePS (Jiang et al.). Each host reduces its ranks'
// data, and sends each block to the one server that adds it up and sends it back.
//
//   a0 <- a1      b0 <- b1       round 0, and back in round 3
//     \  \______/__ /
//      s0        s1              round 1, and back in round 2
//
// With k servers for h hosts and k < h, a server's link would be the busiest. So the hosts add a
// share too, which makes all links equally busy.
//
//   rounds 4        sent by each host S if k >= h, and otherwise 2Sh(h-1)/(h² + kh - 2k)
#include <cmath>
#include <utility>

#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

// Returns the elements that each server adds, and then those that each host does, if any.
std::vector<std::uint64_t> shares_of(std::uint64_t count, int hosts, int servers) {
  const std::uint64_t of_server = 2 * std::max(hosts - 1, 1),
                      of_host = std::max(hosts - servers, 0);
  const std::uint64_t total = servers * of_server + hosts * of_host;
  const std::uint64_t grains = (count + kGrain - 1) / kGrain;
  std::vector<std::uint64_t> shares;
  for (std::uint64_t weight = 0, start = 0;
       std::ssize(shares) < servers + (of_host > 0 ? hosts : 0);) {
    weight += std::ssize(shares) < servers ? of_server : of_host;
    const std::uint64_t end =
        std::min(count, std::uint64_t(__int128(grains) * weight / total) * kGrain);
    shares.push_back(end - std::exchange(start, end));
  }
  return shares;
}

Schedule schedule(const Topology& topology, std::uint64_t count) {
  const int hosts = topology.host_count(), servers = topology.servers(), me = topology.rank();
  const int lanes = topology.fullest_host_size();
  const bool is_server = me >= topology.size();
  Schedule all;
  std::uint64_t offset = 0, kept = 0;
  int lane = 0;
  for (const std::uint64_t length : split(count, lanes, kGrain)) {
    const auto carrier = [&](int host) {
      return topology.rank_on(host, lane * topology.host_size(host) / lanes);
    };
    int place = 0;
    for (const std::uint64_t share : shares_of(length, hosts, servers)) {
      const int block = int(all.blocks.size()), home = place++ - servers;
      const int adder = home < 0 ? topology.size() + servers + home : carrier(home);
      all.blocks.push_back({share, offset, offset});
      offset += share;
      if (is_server) {  // It keeps only its own blocks, end to end.
        all.blocks.back() = {share, kNowhere, adder == me ? kept : kNowhere};
        kept += adder == me ? share : 0;
      }
      if (is_server && adder != me) continue;

      int held = 0;
      if (!is_server) {
        const int host = topology.host_of(me), own = carrier(host);
        if (own != me) {
          all.steps.push_back({0, Action::Send, own, block});
          all.steps.push_back({3, Action::Receive, own, block});
          continue;
        }
        held = 1;
        for (int local = 0; local < topology.local_size(); ++local) {
          const int peer = topology.rank_on(host, local);
          if (peer == me) continue;
          all.steps.push_back({0, Action::Reduce, peer, block, held++, 1});
          all.steps.push_back({3, Action::Send, peer, block});
        }
      }
      if (adder != me) {
        all.steps.push_back({1, Action::Send, adder, block});
        all.steps.push_back({2, Action::Receive, adder, block});
        continue;
      }
      for (int host = 0; host < hosts; ++host) {
        if (host == home) continue;
        const int incoming = topology.host_size(host);
        all.steps.push_back(held == 0
                                ? Step{1, Action::Receive, carrier(host), block}
                                : Step{1, Action::Reduce, carrier(host), block, held, incoming});
        all.steps.push_back({2, Action::Send, carrier(host), block});
        held += incoming;
      }
    }
    ++lane;
  }
  all.sort();
  return all;
}

double seconds(const Topology& topology, const CostModel& costs, double bytes) {
  const double h = topology.host_count(), k = topology.servers();
  if (k == 0 || h == 1) return INFINITY;
  const double load = k >= h ? 1 : 2 * h * (h - 1) / (h * h + k * h - 2 * k);
  const double local = topology.fullest_host_size(), peers = k >= h ? k : k + h - 1;
  const Wire &across = costs.across, &within = costs.within;
  // The servers first have to hear of the call, and the first slices cross their links one by one.
  const double fill = std::min(bytes, local * peers * kChunkBytes) * across.per_byte;
  const double ends = 3 * across.latency + 2 * (local * peers - 1) * across.gap + fill;
  const double inside = 2 * bytes * (local - 1) / local * within.per_byte;
  return ends + std::max(load * bytes * across.per_byte, inside);
}

}  // namespace

const Allreduce kServers{"servers", schedule, seconds};

}  // namespace rondel
