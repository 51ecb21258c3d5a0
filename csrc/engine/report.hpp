// What a rank tells the others when their signatures differ: everything that it has pending.
#pragma once

#include <span>

#include "engine/call.hpp"

namespace rondel {

struct Counts {  // of the unnamed calls made so far
  std::uint64_t calls = 0, barriers = 0;
};

struct Report {
  struct Entry {
    Call call;
    bool awaited;
  };

  int rank = 0;        // in the world, which is how errors name it
  bool stuck = false;  // a thread has been blocked, with nothing changing, for the grace period
  Counts counts;
  std::vector<Entry> entries;

  std::vector<std::byte> encode() const;
  static Report decode(std::span<const std::byte> bytes);
};

}  // namespace rondel
