#include "algorithms/schedule.hpp"

#include <algorithm>
#include <tuple>

namespace rondel {

void Schedule::sort() {
  const auto key = [](const Step& step) {
    return std::tuple(step.round, step.block, step.action != Action::Send);
  };
  if (!std::ranges::is_sorted(steps, {}, key)) std::ranges::stable_sort(steps, {}, key);
}

std::vector<Block> consecutive(std::span<const std::uint64_t> counts) {
  std::vector<Block> blocks;
  blocks.reserve(counts.size());
  std::uint64_t offset = 0;
  for (const std::uint64_t count : counts) {
    blocks.push_back({count, offset, offset});
    offset += count;
  }
  return blocks;
}

std::vector<std::uint64_t> split(std::uint64_t count, int parts, std::uint64_t grain) {
  const std::uint64_t grains = count / grain;
  std::vector<std::uint64_t> counts(parts, grains / parts * grain);
  for (std::uint64_t i = 0; i < grains % parts; ++i) counts[i] += grain;
  counts.back() += count % grain;
  return counts;
}

}  // namespace rondel
