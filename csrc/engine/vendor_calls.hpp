// Collectives by the MPI library or NCCL, for any buffer and for averages too.
//
// NCCL runs a group of calls as one kernel. So a large tensor of a bucket gets a call of its own,
// in place, and nothing else reads or writes it. Each call has a cost too, so the small tensors are
// packed into one more.
#pragma once

#include "engine/path.hpp"

namespace rondel {

// Never for the minimum or maximum of floats, in which vendors may pass over a NaN.
bool vendor_has_allreduce(const Vendor& vendor, const Combination& combination);

// Whether `auto` may take a vendor. It divides before it adds, which loses values near the bottom
// of the type's range. Only in float16 are those values that gradients have.
bool vendor_is_faithful(const Combination& combination);

// The buffers are the same memory, or do not overlap and have one piece each. They are cut alike on
// every rank. An average that `may_round` can be off by one more rounding, and saves two passes.
Routine vendor_allreduce(const Path& path, const Buffer& input, const Buffer& output,
                         Combination combination, bool may_round);

// Each rank in turn gives its share of the bytes to all, in place. The vendor must fuse calls.
Routine vendor_broadcasts(const Path& path, const Buffer& buffer, std::vector<std::uint64_t> shares,
                          int own_rank);

Routine vendor_call(Vendor& vendor, Vendor::Call call);

}  // namespace rondel
