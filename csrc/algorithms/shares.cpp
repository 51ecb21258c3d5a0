// The two halves of an allreduce, in place, for data of which each rank owns a share of any size.
//
// On each host one rank carries a share: its owner, or the rank at the owner's place there. Within
// a host, ranks deal with the carrier directly. Between hosts, the carriers form a chain that ends
// at the owner when reducing, and begins there when gathering.
//
//   host b         host c         host a
//   b0 <- b1       c0 <- c1       a0 <- a1
//   b0 ----------> c0 ----------> a0, the owner
//
//   rounds h on h hosts        sent by each host S(h-1)/h, if the hosts own equally much
#include "algorithms/algorithms.hpp"

namespace rondel {
namespace {

int carrier(const Topology& topology, int host, int owner) {
  host = (host + topology.host_count()) % topology.host_count();
  return topology.rank_on(host, topology.local_rank_of(owner) % topology.host_size(host));
}

// The number of links from the owner's host to this rank's.
int distance_from(const Topology& topology, int owner) {
  const int hosts = topology.host_count();
  return (topology.host_of(topology.rank()) - topology.host_of(owner) + hosts) % hosts;
}

int neighbour(const Topology& topology, int distance) {
  const int me = topology.rank(), place = topology.local_rank_of(me) + distance;
  return topology.rank_on(topology.host_of(me), place % topology.local_size());
}

}  // namespace

Schedule reduce_shares(const Topology& topology, std::span<const std::uint64_t> counts) {
  const Topology hosts = topology.of_hosts();
  const int me = topology.rank(), host = hosts.rank(), last = hosts.size() - 1;
  Schedule all{consecutive(counts), {}};
  for (int owner = 0; owner < topology.size(); ++owner) {
    const int round = (distance_from(topology, owner) + last) % hosts.size();
    if (const int own = carrier(topology, host, owner); own != me) {
      all.steps.push_back({round, Action::Send, own, owner});
      all.blocks[owner].output = kNowhere;
      continue;
    }
    for (int held = 1; held < topology.local_size(); ++held)
      all.steps.push_back({round, Action::Reduce, neighbour(topology, held), owner, held, 1});
    if (round > 0) {
      all.steps.push_back({round, Action::Reduce, carrier(topology, host - 1, owner), owner,
                           topology.local_size(), hosts.weight(host - round, round)});
    }
    if (round < last)
      all.steps.push_back({round + 1, Action::Send, carrier(topology, host + 1, owner), owner});
  }
  all.sort();
  return all;
}

Schedule gather_shares(const Topology& topology, std::span<const std::uint64_t> counts) {
  const int me = topology.rank(), host = topology.host_of(me);
  Schedule all{consecutive(counts), {}};
  for (int owner = 0; owner < topology.size(); ++owner) {
    const int round = distance_from(topology, owner);
    if (owner != me) all.blocks[owner].input = kNowhere;
    if (const int own = carrier(topology, host, owner); own != me) {
      all.steps.push_back({round, Action::Receive, own, owner});
      continue;
    }
    if (round > 0)
      all.steps.push_back({round - 1, Action::Receive, carrier(topology, host - 1, owner), owner});
    if (round < topology.host_count() - 1)
      all.steps.push_back({round, Action::Send, carrier(topology, host + 1, owner), owner});
    for (int distance = 1; distance < topology.local_size(); ++distance)
      all.steps.push_back({round, Action::Send, neighbour(topology, distance), owner});
  }
  all.sort();
  return all;
}

}  // namespace rondel
