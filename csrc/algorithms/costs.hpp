// What `auto` knows of the links. It is fixed for a job, never a live measurement: a choice that
// followed timings would change the order of additions from run to run.
#pragma once

#include <cstdint>
#include <vector>

namespace rondel {

// In seconds: a message of b bytes takes latency + b * per_byte, and each further one that a rank
// sends at the same time a gap more. A pipeline fills one chunk at a time.
struct Wire {
  double latency, gap, per_byte;
};

constexpr double kChunkBytes = 60 << 10;

struct CostModel {
  Wire within, across;  // hosts; the ranks of one share its link to the others

  Wire slowest(int hosts) const { return hosts == 1 ? within : across; }
};

// Shared memory and 10 Gbit/s Ethernet.
constexpr CostModel kAssumedCosts{{1e-6, 0.5e-6, 1 / 5e9}, {25e-6, 5e-6, 1 / 1.25e9}};

struct Allreduce;

// What `rondel tune` has measured. The winners hold for groups of all `ranks`, and the costs for
// all.
struct Tuning {
  struct Winner {
    std::uint64_t least_bytes;
    const Allreduce* algorithm;
  };

  CostModel costs = kAssumedCosts;
  int ranks = 0;
  std::vector<Winner> winners;  // by size
};

}  // namespace rondel
