// Memory that may lie in many pieces. A bucket is a Buffer with one piece for each gradient.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace rondel {

using Piece = std::span<std::byte>;

// A run of bytes in one piece of memory, or across the pieces of a Buffer that outlives it.
class Range {
 public:
  Range() = default;
  Range(std::byte* data, std::size_t bytes) : head_(data, bytes), bytes_(bytes) {}
  Range(Piece head, const Piece* rest, std::size_t bytes)
      : head_(head.first(std::min(head.size(), bytes))), rest_(rest), bytes_(bytes) {}

  std::size_t bytes() const { return bytes_; }
  Piece head() const { return head_; }
  bool contiguous() const { return head_.size() == bytes_; }

  // Drops the first bytes of the head.
  void skip(std::size_t bytes) {
    bytes_ -= bytes;
    head_ = head_.subspan(bytes);
    if (head_.empty() && bytes_ > 0) *this = Range(*rest_, rest_ + 1, bytes_);
  }

 private:
  Piece head_;
  const Piece* rest_ = nullptr;
  std::size_t bytes_ = 0;
};

class Buffer {
 public:
  Buffer() = default;
  Buffer(std::byte* data, std::size_t bytes) : first_(data, bytes), bytes_(bytes) {}

  void append(Piece piece) {
    if (piece.empty()) return;
    if (bytes_ == 0) {
      first_ = piece;
    } else {
      rest_.push_back(piece);
      starts_.push_back(bytes_);
    }
    bytes_ += piece.size();
  }

  std::size_t bytes() const { return bytes_; }
  Range all() const { return range(0, bytes_); }

  Range range(std::size_t offset, std::size_t bytes) const {
    const std::size_t next = std::ranges::upper_bound(starts_, offset) - starts_.begin();
    const Piece head =
        next == 0 ? first_.subspan(offset) : rest_[next - 1].subspan(offset - starts_[next - 1]);
    return Range(head, rest_.data() + next, bytes);
  }

 private:
  Piece first_;  // apart from the rest, so that a single tensor costs no allocation
  std::vector<Piece> rest_;
  std::vector<std::size_t> starts_;
  std::size_t bytes_ = 0;
};

}  // namespace rondel
