// Blocks of memory that are not in use, kept so that steady work allocates nothing. Any thread may
// use a cache. It makes no call to CUDA.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>

#include "device/buffer.hpp"

namespace rondel {

class BlockCache {
 public:
  // Returns the smallest block that has from `bytes` to `most` bytes, or else an empty one.
  Piece take(std::size_t bytes, std::size_t most = SIZE_MAX) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.lower_bound(bytes);
    return found == blocks_.end() || found->first > most ? Piece() : remove(found);
  }

  void put(Piece block) {
    const std::lock_guard lock(mutex_);
    blocks_.emplace(block.size(), block.data());
    bytes_ += block.size();
  }

  // Returns the smallest block if the cache holds more than `limit` bytes, or else an empty one.
  Piece evict(std::size_t limit) {
    const std::lock_guard lock(mutex_);
    return bytes_ > limit ? remove(blocks_.begin()) : Piece();
  }

 private:
  using Blocks = std::multimap<std::size_t, std::byte*>;  // by size

  Piece remove(Blocks::iterator entry) {
    const Piece block(entry->second, entry->first);
    bytes_ -= block.size();
    blocks_.erase(entry);
    return block;
  }

  std::mutex mutex_;
  Blocks blocks_;
  std::size_t bytes_ = 0;
};

}  // namespace rondel
