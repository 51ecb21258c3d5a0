#include "engine/summation.hpp"

#include <numeric>

#include "algorithms/algorithms.hpp"
#include "device/dispatch.hpp"

namespace rondel {
namespace {

Buffer buffer_of(Order& order) { return {reinterpret_cast<std::byte*>(&order), sizeof(order)}; }

Wiring wiring_of_server(const Topology& topology, std::shared_ptr<Network> network,
                        std::shared_ptr<Doorbell> doorbell) {
  Wiring wiring;
  wiring.network_ranks.resize(topology.size() + topology.servers());
  std::iota(wiring.network_ranks.begin(), wiring.network_ranks.end(), 0);
  wiring.network_rings = network->ring_on_news(doorbell);
  wiring.network = std::move(network);
  return wiring;
}

}  // namespace

Routine send_order(Order order, const Topology& topology, Executor& executor) {
  if (topology.rank() != 0 || topology.servers() == 0) co_return;
  Schedule to_all{{{sizeof(order), 0, kNowhere}}, {}};
  for (int server = 0; server < topology.servers(); ++server)
    to_all.steps.push_back({0, Action::Send, topology.size() + server, 0});
  const Buffer buffer = buffer_of(order);
  executor.start(std::move(to_all), buffer, buffer);
  co_await executor;
}

Server::Server(Topology topology, std::shared_ptr<Network> network, int threads)
    : topology_(std::move(topology)),
      cpu_(instruction_sets().front(), threads),
      transport_(topology_, wiring_of_server(topology_, std::move(network), doorbell_), nullptr,
                 no_windows_, cpu_, traffic_),
      executor_(transport_, cpu_, topology_.size()),
      routine_(follow_orders()) {}

Routine Server::follow_orders() {
  for (Order order;;) {
    const Buffer buffer = buffer_of(order);
    executor_.start({{{sizeof(order), kNowhere, 0}}, {{0, Action::Receive, 0, 0}}}, buffer, buffer);
    co_await executor_;
    if (order.count == Order::kStop) co_return;
    Schedule schedule = kServers.schedule(topology_, order.count);
    std::uint64_t bytes = 0;
    for (const Block& block : schedule.blocks)
      bytes += block.output == kNowhere ? 0 : block.count * size_of(order.combination.dtype);
    if (sums_.buffer.bytes() < bytes) sums_ = Scratch(cpu_, bytes);
    cpu_.use_team(bytes >= Cpu::kLeastTeamBytes);
    executor_.start(std::move(schedule), sums_.buffer, sums_.buffer, order.combination);
    co_await executor_;
  }
}

bool Server::serve(std::chrono::steady_clock::duration limit) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < limit;) {
    const Progress progress = routine_.advance();
    if (progress == Progress::Done) return true;
    if (progress == Progress::Some) {
      last_progress_ = Clock::now();
      continue;
    }
    transport_.check();
    doorbell_->sleep_unless([&]() -> Clock::duration {
      if (!transport_.needs_polling()) return transport_.listen() ? Clock::duration() : limit;
      return std::clamp<Clock::duration>((Clock::now() - last_progress_) / 8, 20us, 1ms);
    });
  }
  return false;
}

}  // namespace rondel
