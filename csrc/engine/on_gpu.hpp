// What surrounds the work of an operation on a GPU: connecting, its place in the order of launches,
// the events on either side, and its capture in a graph.
#pragma once

#include "engine/collectives.hpp"

namespace rondel {

using Mover = Routine (*)(Operation&, const Context&, const Path&);

// For an operation that the ranks have agreed on. If it is refused, every rank sets its error.
Routine queue_on_gpu(Operation& operation, const Context& context, Mover move_data);

// For a group that all of its ranks are leaving.
Routine close_gpus(const Context& context);

}  // namespace rondel
