#include "engine/join.hpp"

#include <limits>

#include "device/dispatch.hpp"

namespace rondel {
namespace {

bool needs_only_zeros(const Operation& proxy) {
  const KernelOp op = proxy.call.spec.kernel_op;
  const bool sums =
      op != KernelOp::Min && op != KernelOp::Max && op != KernelOp::Product && op != KernelOp::And;
  return sums || proxy.absent == 0 || proxy.call.bytes() == 0;
}

template <class T>
T identity_of(KernelOp op) {
  using Limits = std::numeric_limits<Math<T>>;
  if (op == KernelOp::Product) return store<T>(1);
  if constexpr (Traits<T>::is_float) {
    return store<T>(op == KernelOp::Min ? Limits::infinity() : -Limits::infinity());
  } else {
    return op == KernelOp::Max ? Limits::min() : Limits::max();
  }
}

void write_identity(const Call& call, std::byte* memory) {
  with_type(call.spec.scalar, [&]<class T>(Type<T>) {
    std::fill_n(reinterpret_cast<T*>(memory), call.bytes() / sizeof(T),
                identity_of<T>(call.spec.kernel_op));
  });
}

Range allocate_zeros(Operation& proxy, Device& device) {
  const Call& call = proxy.call;
  proxy.filler = device.allocate(call.bytes());
  Buffer buffer;
  for (const std::uint64_t bytes : call.bytes_of_each()) {
    buffer.append({proxy.filler.get() + buffer.bytes(), bytes});
  }
  const Range all(proxy.filler.get(), call.bytes());
  device.run({.factor = 0}, all, all);
  proxy.input = proxy.output = buffer;
  return all;
}

}  // namespace

std::shared_ptr<Operation> proxy_for(Call call, const Operation& join) {
  auto proxy = std::make_shared<Operation>();
  if (call.rows_may_differ()) call.shape[0] = 0;
  call.site = join.call.site;
  call.spec.prescale = 1;  // Scaled, the identity would be one no more.
  proxy->flags.resize(call.flag_words);
  if (call.flag_words > 0) proxy->flags[0] = kJoinedFlag;
  proxy->call = std::move(call);
  proxy->access = join.access;
  proxy->input_ready = join.input_ready;
  proxy->is_proxy = true;
  return proxy;
}

void fill_on_host(Operation& proxy, Device& cpu) {
  allocate_zeros(proxy, cpu);
  if (!needs_only_zeros(proxy)) write_identity(proxy.call, proxy.filler.get());
}

Routine fill_on_gpu(Operation& proxy, Gpu& gpu) {
  const Range all = allocate_zeros(proxy, gpu);
  if (needs_only_zeros(proxy)) co_return;
  const Memory pinned = gpu.allocate_pinned(all.bytes());
  write_identity(proxy.call, pinned.get());
  gpu.run({}, all, Range(pinned.get(), all.bytes()));
  const Event copied = gpu.mark(gpu.stream());
  Until is_copied([&] { return gpu.has_reached(copied); });
  co_await is_copied;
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
