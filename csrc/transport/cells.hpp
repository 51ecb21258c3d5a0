// The cells that one rank may write into, for any of its links within the host.
//
// Cells change hands. Writing into one that the peer has just read would have to take every cache
// line back from the peer's core. So a reader keeps the cell, which is now in its own cache, for
// its own next message, and gives the sender a spare one. That makes an allreduce a fifth faster.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rondel {

class Cells {
 public:
  using Number = std::uint32_t;
  // A rank always has, or will get back, this many for each of its links.
  static constexpr std::size_t kPerLink = 4;

  static std::size_t memory_bytes(int ranks, std::size_t cell_bytes) {
    return std::size_t(ranks) * (ranks - 1) * kPerLink * cell_bytes;
  }

  Cells(std::byte* memory, std::size_t cell_bytes, int own, int ranks)
      : memory_(memory), cell_bytes_(cell_bytes) {
    const Number count = Number((ranks - 1) * kPerLink);
    for (Number i = 0; i < count; ++i) cold_.push_back(own * count + i);
  }

  std::byte* data(Number cell) const { return memory_ + cell * cell_bytes_; }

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
  std::vector<Number> warm_, cold_;
};

}  // namespace rondel
