#include "engine/opening.hpp"

#include "algorithms/algorithms.hpp"
#include "engine/in_windows.hpp"

namespace rondel {
namespace {

Range words_as_bytes(const Exchange& exchange, std::size_t bytes) {
  return {reinterpret_cast<std::byte*>(exchange.words().data()), bytes};
}

// A small broadcast is the OR of the root's words with everyone else's zeros.
std::size_t words_of_broadcast(const Operation& operation) {
  return (operation.output.bytes() + 7) / 8;
}

// The ranks learn whether all have the same number, since the OR of equal numbers shares no bit
// with the OR of their complements.
constexpr std::size_t kVoteWords = 2;

void cast_vote(Exchange& exchange, std::optional<std::uint64_t> number) {
  const std::span<std::uint64_t> words = exchange.words().last(kVoteWords);
  words[0] = number.value_or(~std::uint64_t(0));
  words[1] = ~number.value_or(0);
}

bool is_unanimous(const Exchange& exchange) {
  const std::span<std::uint64_t> words = exchange.words().last(kVoteWords);
  return (words[0] & words[1]) == 0;
}

// It is the same on all ranks that agree on a call whose data does not ride.
bool votes_on_windows(const Operation& operation, const Context& context) {
  const CollectiveSpec& spec = operation.call.spec;
  return spec.kind == Kind::Allreduce && spec.reduction != Reduction::Adasum &&
         !operation.call.on_gpu && context.topology.host_count() == 1 &&
         context.topology.size() > 1 &&
         context.exchange.fits(operation.flags.size() + kVoteWords, 0);
}

}  // namespace

bool rides(const Operation& operation, const Context& context) {
  const CollectiveSpec& spec = operation.call.spec;
  if (operation.call.on_gpu) return false;
  if (spec.spreads()) return context.exchange.fits(words_of_broadcast(operation), 0);
  const bool doubles = spec.algorithm == CollectiveSpec::kAuto ||
                       (spec.algorithm >= 0 && allreduces()[spec.algorithm] == &kDoubling);
  return spec.kind == Kind::Allreduce && doubles && spec.reduction != Reduction::Adasum &&
         context.exchange.fits(operation.flags.size(), wire_bytes(spec, operation.input));
}

void open_exchange(const Operation& operation, const Context& context) {
  const Call& call = operation.call;
  const CollectiveSpec& spec = call.spec;
  const bool has_data = rides(operation, context);
  Exchange& exchange = context.exchange;
  Device& cpu = context.host.device;
  if (spec.reduces()) {
    const std::size_t bytes = has_data ? wire_bytes(spec, operation.input) : 0;
    const bool votes = !has_data && votes_on_windows(operation, context);
    const std::size_t words = operation.flags.size() + votes * kVoteWords;
    exchange.open(call.signature(), words, bytes, combination_of(spec, context));
    if (votes) cast_vote(exchange, place_in_windows(operation, context));
    std::ranges::copy(operation.flags, exchange.words().begin());
    if (has_data) cpu.run(to_wire(spec), exchange.payload(), operation.input.all());
  } else if (spec.spreads()) {
    exchange.open(call.signature(), has_data ? words_of_broadcast(operation) : 0);
    if (has_data && context.topology.rank() == spec.root) {
      cpu.copy(words_as_bytes(exchange, operation.output.bytes()), operation.input.all());
    }
  } else if (spec.gathers()) {
    exchange.open(call.signature(), context.topology.size());
    exchange.words()[context.topology.rank()] = call.shape[0];
  } else if (spec.kind == Kind::Scatter) {  // Only the root's splits are not zeros.
    exchange.open(call.signature(), context.topology.size());
    std::ranges::copy(operation.splits, exchange.words().begin());
  } else if (spec.kind == Kind::Alltoall) {
    const std::vector<std::uint64_t>& splits = operation.splits;
    const bool are_even = std::ranges::count(splits, splits[0]) == std::ssize(splits);
    exchange.open(call.signature(), kVoteWords);
    cast_vote(exchange, are_even ? std::optional(splits[0]) : std::nullopt);
  } else {
    exchange.open(call.signature());
  }
}

void read_exchange(Operation& operation, const Context& context, bool is_whole) {
  const CollectiveSpec& spec = operation.call.spec;
  const Exchange& exchange = context.exchange;
  Device& cpu = context.host.device;
  if (spec.reduces()) {
    std::ranges::copy(exchange.words().first(operation.flags.size()), operation.flags.begin());
    operation.is_alike = exchange.words().size() > operation.flags.size() && is_unanimous(exchange);
    if (!is_whole) return;
    ++context.counters.allreduces[kDoubling.name];
    cpu.run(from_wire(operation, context.topology.size()), operation.output.all(),
            exchange.payload());
  } else if (spec.spreads() && is_whole) {
    const bool is_root = context.topology.rank() == spec.root;  // what it sends may be read-only
    cpu.copy(operation.output.all(),
             is_root ? operation.input.all() : words_as_bytes(exchange, operation.output.bytes()));
  } else if (spec.gathers()) {
    operation.rows.assign(exchange.words().begin(), exchange.words().end());
    if (spec.kind == Kind::Gather && context.topology.rank() != spec.root)
      std::ranges::fill(operation.rows, 0);
  } else if (spec.kind == Kind::Scatter) {
    operation.rows.assign(context.topology.size(), 0);
    operation.rows[spec.root] = exchange.words()[context.topology.rank()];
  } else if (spec.kind == Kind::Alltoall) {
    operation.is_alike = is_unanimous(exchange);
  }
}

}  // namespace rondel
