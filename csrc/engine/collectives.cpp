#include "engine/collectives.hpp"

#include <numeric>

#include "algorithms/algorithms.hpp"
#include "device/dispatch.hpp"

namespace rondel {
namespace {

// The conversions on either side of a reduction.
Kernel to_wire(const Recipe& recipe) {
  return {.from = recipe.scalar, .to = recipe.wire, .factor = recipe.prescale};
}

Kernel from_wire(const Recipe& recipe, int ranks) {
  return {.from = recipe.wire,
          .to = recipe.scalar,
          .divisor = recipe.divides ? ranks : 1,
          .factor = recipe.postscale};
}

struct Scratch {
  Scratch() = default;
  Scratch(Device& device, std::size_t bytes)
      : memory(device.allocate(bytes)), buffer(memory.get(), bytes) {}
  Memory memory;
  Buffer buffer;
};

Routine allreduce(Operation& operation, const Context& context) {
  const Recipe& recipe = operation.call.recipe;
  Exchange& exchange = context.exchange;
  Device& device = context.device;
  const Combination combination{recipe.wire, recipe.verb, context.topology.size()};
  const std::uint64_t count = operation.input.bytes() / size_of(recipe.scalar);
  const std::uint64_t bytes = count * size_of(recipe.wire);
  const Allreduce* forced =
      recipe.algorithm == Recipe::kAuto ? nullptr : allreduces()[recipe.algorithm];
  const bool rides =
      (!forced || forced == &kDoubling) && exchange.fits(operation.flags.size(), bytes);

  exchange.open(operation.call.signature(), operation.flags.size(), rides ? bytes : 0, combination);
  std::ranges::copy(operation.flags, exchange.words().begin());
  if (rides) device.run(to_wire(recipe), exchange.payload(), operation.input.all());
  co_await exchange;
  if (!exchange.agreed()) co_return;
  std::ranges::copy(exchange.words(), operation.flags.begin());

  const Allreduce& algorithm = rides    ? kDoubling
                               : forced ? *forced
                                        : cheapest_allreduce(context.topology, bytes);
  ++context.counters.allreduces[algorithm.name];
  Scratch scratch;
  Range result = exchange.payload();
  if (!rides) {
    if (recipe.wire != recipe.scalar) scratch = Scratch(device, bytes);
    const Buffer& work = scratch.memory ? scratch.buffer : operation.output;
    const bool converts = !only_copies(to_wire(recipe));
    if (converts) device.run(to_wire(recipe), work.all(), operation.input.all());
    context.executor.start(algorithm.schedule(context.topology, count),
                           converts ? work : operation.input, work, combination);
    co_await context.executor;
    result = work.all();
  }
  device.run(from_wire(recipe, combination.ranks), operation.output.all(), result);
}

Routine scatter_reduced(Operation& operation, const Context& context) {
  const Recipe& recipe = operation.call.recipe;
  Device& device = context.device;
  context.exchange.open(operation.call.signature());
  co_await context.exchange;
  if (!context.exchange.agreed()) co_return;

  const Combination combination{recipe.wire, recipe.verb, context.topology.size()};
  std::vector<std::uint64_t> counts = split(operation.call.shape[0], combination.ranks);
  for (std::uint64_t& count : counts) count *= operation.call.row_bytes() / size_of(recipe.scalar);
  const auto on_wire = [&](const Buffer& buffer) {
    return Scratch(device, buffer.bytes() / size_of(recipe.scalar) * size_of(recipe.wire));
  };
  Scratch converted, reduced;
  if (!only_copies(to_wire(recipe))) {
    converted = on_wire(operation.input);
    device.run(to_wire(recipe), converted.buffer.all(), operation.input.all());
  }
  if (recipe.wire != recipe.scalar) reduced = on_wire(operation.output);
  const Buffer& result = reduced.memory ? reduced.buffer : operation.output;
  context.executor.start(reduce_scatter(context.topology, counts),
                         converted.memory ? converted.buffer : operation.input, result,
                         combination);
  co_await context.executor;
  device.run(from_wire(recipe, combination.ranks), operation.output.all(), result.all());
}

Routine gather_rows(Operation& operation, const Context& context) {
  Exchange& exchange = context.exchange;
  exchange.open(operation.call.signature(), context.topology.size());
  exchange.words()[context.topology.rank()] = operation.call.shape[0];
  co_await exchange;
  if (!exchange.agreed()) co_return;

  operation.rows.assign(exchange.words().begin(), exchange.words().end());
  std::vector<std::uint64_t> counts = operation.rows;
  for (std::uint64_t& count : counts) count *= operation.call.row_bytes();
  const std::uint64_t bytes = std::reduce(counts.begin(), counts.end());
  if (bytes != operation.output.bytes()) {
    operation.spill = context.device.allocate(bytes);
    operation.output = Buffer(operation.spill.get(), bytes);
  }
  context.executor.start(allgather(context.topology, counts), operation.input, operation.output);
  co_await context.executor;
}

Routine spread(Operation& operation, const Context& context) {
  Exchange& exchange = context.exchange;
  const int root = operation.call.recipe.root;
  const std::uint64_t bytes = operation.output.bytes(), words = (bytes + 7) / 8;
  // A small broadcast is the OR of the root's words with everyone else's zeros.
  const bool rides = exchange.fits(words, 0);
  exchange.open(operation.call.signature(), rides ? words : 0);
  const Range riding(reinterpret_cast<std::byte*>(exchange.words().data()), bytes);
  if (rides && context.topology.rank() == root) context.device.copy(riding, operation.input.all());
  co_await exchange;
  if (!exchange.agreed()) co_return;

  if (rides) {
    context.device.copy(operation.output.all(), riding);
  } else {
    const int fanout = cheapest_fanout(context.topology, bytes);
    context.executor.start(broadcast(context.topology, bytes, root, fanout), operation.input,
                           operation.output);
    co_await context.executor;
  }
}

Routine meet(Operation& operation, const Context& context) {
  context.exchange.open(operation.call.signature());
  co_await context.exchange;
}

}  // namespace

Routine perform(Operation& operation, const Context& context) {
  switch (operation.call.recipe.kind) {
    case Kind::Allreduce:
      return allreduce(operation, context);
    case Kind::Allgather:
      return gather_rows(operation, context);
    case Kind::Broadcast:
      return spread(operation, context);
    case Kind::ReduceScatter:
      return scatter_reduced(operation, context);
    case Kind::Barrier:
    case Kind::Leave:
      break;
  }
  return meet(operation, context);
}

}  // namespace rondel
