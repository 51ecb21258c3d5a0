// Which ranks share a host, as one rank sees it.
//
// Algorithms work on positions, in which the ranks of a host are neighbours however the launcher
// dealt them out. A ring then crosses the network once for each host.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "algorithms/costs.hpp"

namespace rondel {

class Topology {
 public:
  // hosts[r] numbers the host of rank r, from 0 and without gaps. Summation servers are no
  // ranks, but have the numbers that follow the ranks'.
  Topology(int rank, std::vector<int> hosts, int servers = 0)
      : rank_(rank),
        servers_(servers),
        hosts_(std::move(hosts)),
        ranks_(hosts_.size()),
        positions_(hosts_.size()) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    std::ranges::stable_sort(ranks_, {}, [&](int r) { return hosts_[r]; });
    for (int position = 0; position < size(); ++position) {
      positions_[ranks_[position]] = position;
      if (position == 0 || host_of(ranks_[position]) != host_of(ranks_[position - 1])) {
        host_starts_.push_back(position);
      }
    }
    host_starts_.push_back(size());
    for (int host = 0; host < host_count(); ++host) fullest_ = std::max(fullest_, host_size(host));
  }

  int rank() const { return rank_; }
  int size() const { return int(hosts_.size()); }
  int servers() const { return servers_; }
  Topology without_servers() const {
    Topology plain = *this;
    plain.servers_ = 0;
    return plain;
  }

  // The tuning must outlive the topology.
  Topology following(const Tuning& tuning) && {
    tuning_ = &tuning;
    return std::move(*this);
  }
  const Tuning* tuning() const { return tuning_; }
  const CostModel& costs() const { return tuning_ ? tuning_->costs : kAssumedCosts; }

  int position() const { return positions_[rank_]; }
  int position_of(int rank) const { return positions_[rank]; }
  // Positions wrap round, in both directions.
  int rank_at(int position) const { return ranks_[(position % size() + size()) % size()]; }

  // How many ranks' contributions a run of positions starts with.
  int weight(int first, int count) const {
    if (weights_before_.empty()) return count;
    first = (first % size() + size()) % size();
    const int end = first + count, wraps = end > size();
    return wraps * weights_before_.back() + weights_before_[end - wraps * size()] -
           weights_before_[first];
  }

  // A topology in which each host is one rank, which weighs as much as all of its own.
  Topology of_hosts() const {
    std::vector<int> numbers(host_count());
    std::iota(numbers.begin(), numbers.end(), 0);
    Topology hosts(host_of(rank_), std::move(numbers));
    hosts.weights_before_ = host_starts_;
    return hosts;
  }

  int rank_on(int host, int local_rank) const { return ranks_[host_starts_[host] + local_rank]; }
  int host_count() const { return int(host_starts_.size()) - 1; }
  int host_of(int rank) const { return hosts_[rank]; }
  int host_size(int host) const { return host_starts_[host + 1] - host_starts_[host]; }
  int fullest_host_size() const { return fullest_; }
  int local_size() const { return host_size(host_of(rank_)); }
  int local_rank_of(int rank) const { return positions_[rank] - host_starts_[hosts_[rank]]; }
  bool is_local(int rank) const { return hosts_[rank] == hosts_[rank_]; }

 private:
  int rank_, servers_;
  const Tuning* tuning_ = nullptr;
  std::vector<int> hosts_, ranks_, positions_, host_starts_;
  std::vector<int> weights_before_;  // by position; empty if each weighs 1
  int fullest_ = 0;
};

}  // namespace rondel
