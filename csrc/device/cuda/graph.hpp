// What Rondel keeps for a CUDA graph that the program captures.
//
// A graph holds the addresses of the buffers that its kernels use. So it has buffers of its own,
// which later graphs get only once CUDA has destroyed it.
#pragma once

#include <atomic>
#include <vector>

#include "device/cuda/block_cache.hpp"

namespace rondel {

struct Graph {
  Graph(unsigned long long id, BlockCache& heirs) : id(id), heirs(heirs) {}
  ~Graph() {
    for (const Piece block : blocks) heirs.put(block);
  }

  const unsigned long long id;        // CUDA's number for the capture
  std::atomic<bool> is_alive = true;  // the graph can be replayed, or a replay is still running
  std::vector<Piece> blocks;
  BlockCache idle;  // those of its blocks that the next captured operation may use again
  BlockCache& heirs;
};

}  // namespace rondel
