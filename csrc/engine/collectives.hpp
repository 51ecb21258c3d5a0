// What each kind of operation does, from its signature to its result.
#pragma once

#include <map>

#include "device/cpu.hpp"
#include "engine/exchange.hpp"
#include "engine/gpu_route.hpp"
#include "engine/launch_order.hpp"
#include "engine/operation.hpp"
#include "transport/host.hpp"

namespace rondel {

struct Counters {
  std::uint64_t operations = 0, negotiations = 0, exchanges = 0;
  std::uint64_t over_nccl = 0, staged = 0;  // operations on a GPU
  std::uint64_t in_windows = 0;
  std::map<std::string_view, std::uint64_t> allreduces;  // by algorithm
};

struct Context {
  const Topology& topology;
  Exchange& exchange;
  Path host;
  Cpu& cpu;
  const HostTransport& transport;
  GpuRoute& gpus;
  LaunchToken& token;
  std::uint64_t group;  // its id
  Counters& counters;
  const bool& is_traced;
};

// Opens with the exchange, and stops with the operation's memory untouched if ranks do not agree.
Routine perform(Operation& operation, const Context& context);

}  // namespace rondel
