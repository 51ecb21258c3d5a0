// An allreduce within one host, on data that lies at the same place in every rank's window.
//
// Each rank reads its share from all ranks, and writes the result to all, with no copy in between.
// It adds in the order of `direct`, so the bits are those that other memory would give.
#pragma once

#include "engine/collectives.hpp"

namespace rondel {

// Returns a number that is equal on all ranks if their data lies alike, or nothing if this rank's
// cannot be reduced in windows.
std::optional<std::uint64_t> place_in_windows(const Operation& operation, const Context& context);

Routine reduce_in_windows(Operation& operation, const Context& context);

}  // namespace rondel
