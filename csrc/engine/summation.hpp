// Summation servers are processes beside the job, which only add (algorithms/servers.cpp).
//
// They take no part in agreement. Once the world's ranks have agreed on a call, rank 0 sends every
// server an order, and so the servers see the calls in the same sequence.
#pragma once

#include <chrono>

#include "device/cpu.hpp"
#include "engine/executor.hpp"
#include "transport/host.hpp"

namespace rondel {

struct Order {
  static constexpr std::uint64_t kStop = ~std::uint64_t(0);
  std::uint64_t count = kStop;
  Combination combination;
};

// Does nothing on the other ranks.
Routine send_order(Order order, const Topology& topology, Executor& executor);

class Server {
 public:
  // The network spans the world's ranks, and then the servers.
  Server(Topology topology, std::shared_ptr<Network> network, int threads);

  // Serves for about so long, and returns whether the world has left.
  bool serve(std::chrono::steady_clock::duration limit);

 private:
  Routine follow_orders();

  const Topology topology_;
  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  Cpu cpu_;
  Traffic traffic_;
  const Windows no_windows_{};
  Scratch sums_;
  HostTransport transport_;
  Executor executor_;
  Routine routine_;
  std::chrono::steady_clock::time_point last_progress_;
};

}  // namespace rondel
