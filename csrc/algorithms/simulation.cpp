#include "algorithms/simulation.hpp"

namespace rondel {
namespace {

struct Message {  // a ring of 4,096 ranks has 33 million, so it is small
  std::uint16_t from, to;
  std::uint32_t block;
};

struct Arrival {
  float with_bytes = 0, bare = 0;
};

struct Load {  // seconds for which a link is busy, in each direction
  double out = 0, in = 0;
};

}  // namespace

double simulate(const Allreduce& algorithm, const std::vector<int>& hosts, const CostModel& costs,
                std::uint64_t bytes) {
  const int ranks = int(hosts.size());
  std::vector<std::vector<Message>> rounds;
  std::vector<Block> blocks;
  for (int rank = 0; rank < ranks; ++rank) {
    Schedule own = algorithm.schedule(Topology(rank, hosts), (bytes + 3) / 4);
    for (const Step& step : own.steps) {
      if (step.action != Action::Send || own.blocks[step.block].count == 0) continue;
      if (std::ssize(rounds) <= step.round) rounds.resize(step.round + 1);
      rounds[step.round].push_back(
          {std::uint16_t(rank), std::uint16_t(step.peer), std::uint32_t(step.block)});
    }
    blocks = std::move(own.blocks);
  }

  std::vector<Arrival> ready(ranks * blocks.size()), arrivals;
  std::vector<Load> of_hosts(ranks), of_ranks(ranks);
  Arrival last;
  for (const std::vector<Message>& messages : rounds) {
    arrivals.clear();
    for (const auto& [from, to, block] : messages) {
      const bool crosses = hosts[from] != hosts[to];
      const Wire& wire = crosses ? costs.across : costs.within;
      const double size = 4 * double(blocks[block].count);
      (crosses ? of_hosts[hosts[from]] : of_ranks[from]).out += wire.gap + size * wire.per_byte;
      (crosses ? of_hosts[hosts[to]] : of_ranks[to]).in += wire.gap + size * wire.per_byte;
      const Arrival& start = ready[from * blocks.size() + block];
      const double slice = std::min(size, kChunkBytes) * wire.per_byte;
      arrivals.push_back(
          {float(start.with_bytes + wire.latency + slice), float(start.bare + wire.latency)});
    }
    for (std::size_t i = 0; i < messages.size(); ++i) {
      for (Arrival* time : {&ready[messages[i].to * blocks.size() + messages[i].block], &last}) {
        *time = {std::max(time->with_bytes, arrivals[i].with_bytes),
                 std::max(time->bare, arrivals[i].bare)};
      }
    }
  }
  double busiest = 0;
  for (const auto* loads : {&of_hosts, &of_ranks}) {
    for (const Load& load : *loads) busiest = std::max({busiest, load.out, load.in});
  }
  return std::max<double>(last.with_bytes, last.bare + busiest);
}

}  // namespace rondel
