// An allreduce by the MPI library or NCCL, for any buffer and for averages too.
#pragma once

#include "engine/path.hpp"

namespace rondel {

// Never for the minimum or maximum of floats, in which vendors may pass over a NaN.
bool vendor_has_allreduce(const Vendor& vendor, const Combination& combination);

// Whether `auto` may take a vendor. It divides before it adds, which loses values near the bottom
// of the type's range. Only in float16 are those values that gradients have.
bool vendor_is_faithful(const Combination& combination);

// The buffers are the same memory, or do not overlap. They are cut alike on every rank.
Routine vendor_allreduce(const Path& path, const Buffer& input, const Buffer& output,
                         Combination combination);

Routine vendor_call(Vendor& vendor, Vendor::Call call);

}  // namespace rondel
