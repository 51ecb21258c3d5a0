// What one launch is given. It travels as the kernel's argument, so no memory has to outlive it.
#pragma once

#include "device/dispatch.hpp"

namespace rondel {

// A block of threads does one tile of one segment, in which each thread takes a few vectors.
constexpr int kThreads = 256, kVectorsPerThread = 2, kVectorBytes = 16;

// The elements in a tile, if the larger of the kernel's two types has this size.
constexpr int tile_elements(Size widest) {
  return kThreads * kVectorsPerThread * int(kVectorBytes / widest);
}

struct Batch {
  static constexpr int kMostSegments = 112;

  Kernel kernel;
  int count;
  unsigned ends[kMostSegments];  // how many tiles there are, up to and with each segment
  Segment segments[kMostSegments];
};
static_assert(sizeof(Batch) <= 4096, "CUDA's limit on a kernel's arguments");

}  // namespace rondel
