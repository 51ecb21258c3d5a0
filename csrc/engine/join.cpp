#include "engine/join.hpp"

namespace rondel {

std::shared_ptr<Operation> proxy_for(Call call, const Operation& join) {
  auto proxy = std::make_shared<Operation>();
  if (call.rows_may_differ()) call.shape[0] = 0;
  call.site = join.call.site;
  proxy->flags.resize(call.flag_words);
  if (call.flag_words > 0) proxy->flags[0] = kJoinedFlag;
  proxy->call = std::move(call);
  proxy->access = join.access;
  proxy->input_ready = join.input_ready;
  proxy->is_proxy = true;
  return proxy;
}

void fill_with_zeros(Operation& proxy, Device& device) {
  const Call& call = proxy.call;
  proxy.zeros = device.allocate(call.bytes());
  Buffer buffer;
  for (const std::uint64_t bytes : call.bytes_of_each()) {
    buffer.append({proxy.zeros.get() + buffer.bytes(), bytes});
  }
  const Range all(proxy.zeros.get(), call.bytes());
  device.run({.factor = 0}, all, all);
  proxy.input = proxy.output = buffer;
}

Routine find_last(Operation& join, Exchange& exchange, const Topology& topology) {
  constexpr std::uint64_t kMostMissed = (1 << 24) - 1, kLongest = (1ull << 40) - 1;
  const std::uint64_t waited = (Clock::now() - join.accepted) / std::chrono::microseconds(1);
  exchange.open(Exchange::kAgreed, topology.size());
  exchange.words()[topology.rank()] =
      std::min(join.calls_missed, kMostMissed) << 40 | std::min(waited, kLongest);
  co_await exchange;
  const std::span<std::uint64_t> earliness = exchange.words();
  join.last_to_join = int(std::ranges::min_element(earliness) - earliness.begin());
}

}  // namespace rondel
