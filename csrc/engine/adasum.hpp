// Adasum (Maleki et al., 2020) combines two tensors a and b into
//
//   (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b
//
// which is their sum if they are orthogonal, and their mean if they are parallel. Ranks pair up as
// in recursive doubling. Each pairing needs whole tensors, so it is no schedule of its own.
#pragma once

#include "engine/operation.hpp"
#include "engine/path.hpp"

namespace rondel {

// `data` is the call's tensors in host memory, end to end, in the spec's wire type.
Routine adasum(const Call& call, Piece data, const Path& host, int rank, int ranks);

}  // namespace rondel
