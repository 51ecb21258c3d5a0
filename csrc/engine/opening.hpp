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
inline Kernel to_wire(const CollectiveSpec& spec) {
  return {.from = spec.scalar, .to = spec.wire, .factor = spec.prescale};
}

// An average has been taken over all `ranks`, of which those that are absent gave zeros.
inline Kernel from_wire(const Operation& operation, int ranks) {
  const CollectiveSpec& spec = operation.call.spec;
  const int present = ranks - operation.absent;
  const bool corrects = operation.absent > 0 && spec.kernel_op == KernelOp::Mean;
  return {.from = spec.wire,
          .to = spec.scalar,
          .divisor = spec.divides ? present : 1,
          .factor = corrects ? spec.postscale * ranks / present : spec.postscale};
}

inline Combination combination_of(const CollectiveSpec& spec, const Context& context) {
  return {spec.wire, spec.kernel_op, context.topology.size()};
}

// The size of a reduction's buffer, as it travels.
inline std::uint64_t wire_bytes(const CollectiveSpec& spec, const Buffer& buffer) {
  return buffer.bytes() / size_of(spec.scalar) * size_of(spec.wire);
}

}  // namespace rondel
