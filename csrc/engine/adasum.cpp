#include "engine/adasum.hpp"

#include "algorithms/algorithms.hpp"
#include "device/dispatch.hpp"

namespace rondel {
namespace {

// Both ranks of a pair run it, with a and b swapped. Every line is symmetric, so the bits agree.
template <class T>
void combine(T* own, const T* other, std::size_t count) {
  double dot = 0, own_norm = 0, other_norm = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const double a = load(own[i]), b = load(other[i]);
    dot += a * b;
    own_norm += a * a;
    other_norm += b * b;
  }
  const auto weight = [&](double norm) { return norm > 0 ? 1 - dot / norm / 2 : 1; };
  const double own_weight = weight(own_norm), other_weight = weight(other_norm);
  for (std::size_t i = 0; i < count; ++i) {
    const double a = load(own[i]), b = load(other[i]);
    own[i] = store<T>(settle(Math<T>(own_weight * a + other_weight * b)));
  }
}

void combine_each(const Call& call, std::byte* own, const std::byte* other) {
  with_type(call.spec.wire, [&]<class T>(Type<T>) {
    if constexpr (Traits<T>::is_float) {
      std::size_t first = 0;
      for (const std::uint64_t bytes : call.bytes_of_each()) {
        const std::size_t count = bytes / size_of(call.spec.scalar);
        combine(reinterpret_cast<T*>(own) + first, reinterpret_cast<const T*>(other) + first,
                count);
        first += count;
      }
    }
  });
}

}  // namespace

Routine adasum(const Call& call, Piece data, const Path& host, int rank, int ranks) {
  const std::uint64_t bytes = data.size();
  const Buffer own(data.data(), bytes);
  const Scratch other(host.device, bytes);
  // The result depends on who pairs with whom, so that goes by rank and not by host.
  const std::vector<Step> steps = kDoubling.schedule({rank, std::vector<int>(ranks)}, 0).steps;
  for (std::size_t first = 0, end = 0; first < steps.size(); first = end) {
    Schedule round{{{bytes, 0, kNowhere}, {bytes, kNowhere, 0}}, {}};
    for (; end < steps.size() && steps[end].round == steps[first].round; ++end) {
      const bool sends = steps[end].action == Action::Send;
      round.steps.push_back({0, sends ? Action::Send : Action::Receive, steps[end].peer, !sends});
    }
    const bool combines = steps[end - 1].action == Action::Reduce;
    host.executor.start(std::move(round), own, combines ? other.buffer : own);
    co_await host.executor;
    if (combines) combine_each(call, data.data(), other.memory.get());
  }
}

}  // namespace rondel
