// How an operation opens: what it puts into the exchange of signatures, and takes out of it.
#pragma once

#include "device/dispatch.hpp"
#include "engine/collectives.hpp"

namespace rondel {

// Whether its data rides on its signature, as a little in host memory does. Data on a GPU never
// does, since the host would have to wait for it.
bool rides(const Operation& operation, const Context& context);
void open_exchange(const Operation& operation, const Context& context);
void read_exchange(Operation& operation, const Context& context, bool is_whole);

// The conversions on either side of a reduction.
inline Kernel to_wire(const Recipe& recipe) {
  return {.from = recipe.scalar, .to = recipe.wire, .factor = recipe.prescale};
}

inline Kernel from_wire(const Recipe& recipe, int ranks) {
  return {.from = recipe.wire,
          .to = recipe.scalar,
          .divisor = recipe.divides ? ranks : 1,
          .factor = recipe.postscale};
}

inline Combination combination_of(const Recipe& recipe, const Context& context) {
  return {recipe.wire, recipe.verb, context.topology.size()};
}

// The size of a reduction's buffer, as it travels.
inline std::uint64_t wire_bytes(const Recipe& recipe, const Buffer& buffer) {
  return buffer.bytes() / size_of(recipe.scalar) * size_of(recipe.wire);
}

}  // namespace rondel
