// The stream that a caller's work on a GPU is queued on.
#pragma once

#include "engine/gpu_access.hpp"

namespace rondel {

struct Stream {
  std::shared_ptr<GpuAccess> access;
  cu::Stream stream;
  // The caller's allocator will not hand the memory out again before this stream is done with it.
  bool guards_memory;
  std::shared_ptr<Graph> graph;  // into which it is being captured
};

}  // namespace rondel
