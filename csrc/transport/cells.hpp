// The cells that one rank may write into, for any of its links within the host.
//
// Cells change hands. Writing into one that the peer has just read would have to take every cache
// line back from the peer's core. So a reader keeps the cell, which is now in its own cache, for
// its own next message, and gives the sender a spare one. That makes an allreduce a fifth faster.
//
// That holds within a memory node. A link to another node keeps cells of its own, which lie on the
// reader's node, since a write to far memory need not wait, and a read must.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/shared_memory.hpp"

namespace rondel {

class Cells {
 public:
  using Number = std::uint32_t;
  // A rank always has, or will get back, this many for each of its links.
  static constexpr std::size_t kPerLink = 4;

  static std::size_t memory_bytes(int ranks, std::size_t cell_bytes) {
    return std::size_t(ranks) * (ranks - 1) * kPerLink * cell_bytes;
  }

  // `nodes` has the memory node of each local rank, or -1 for one that may run on several.
  Cells(std::byte* memory, std::size_t cell_bytes, int own, std::vector<int> nodes)
      : memory_(memory), cell_bytes_(cell_bytes), own_(own), nodes_(std::move(nodes)) {
    for (int peer = 0; peer < int(nodes_.size()); ++peer) {
      if (peer == own || is_far(peer)) continue;
      for (Number i = 0; i < kPerLink; ++i) cold_.push_back(first_for(peer) + i);
    }
  }

  std::byte* data(Number cell) const { return memory_ + cell * cell_bytes_; }

  bool is_far(int peer) const {
    return nodes_[own_] != nodes_[peer] && nodes_[own_] >= 0 && nodes_[peer] >= 0;
  }
  Number first_for(int peer) const {
    return Number((own_ * (nodes_.size() - 1) + peer - (peer > own_)) * kPerLink);
  }
  // Call this before the first write into the cells for a far peer.
  void place_near(int peer) const {
    prefer_node(data(first_for(peer)), kPerLink * cell_bytes_, nodes_[peer]);
  }

  Number take() { return pop(warm_.empty() ? cold_ : warm_); }
  void put_back(Number cell) { cold_.push_back(cell); }

  // For a cell that has been read: the one that its sender gets back.
  Number trade(Number cell) {
    if (warm_.size() == kMostWarm || cold_.empty()) return cell;
    warm_.push_back(cell);
    return pop(cold_);
  }

 private:
  static constexpr std::size_t kMostWarm = 2;

  static Number pop(std::vector<Number>& stack) {
    const Number top = stack.back();
    stack.pop_back();
    return top;
  }

  std::byte* const memory_;
  const std::size_t cell_bytes_;
  const int own_;
  const std::vector<int> nodes_;
  std::vector<Number> warm_, cold_;
};

}  // namespace rondel
