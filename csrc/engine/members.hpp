// Who is in a group.
#pragma once

#include <cstdint>
#include <vector>

namespace rondel {

struct GroupMembers {
  std::uint64_t id;        // the same on all of its ranks, and unlike any other group's
  std::vector<int> ranks;  // in the world, which is how errors name them
};

}  // namespace rondel
