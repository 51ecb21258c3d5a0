// Kernels on the host, compiled once for each instruction set and chosen at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/device.hpp"
#include "device/team.hpp"

namespace rondel {

// The instruction sets that this processor has kernels for, best first.
std::vector<std::string> instruction_sets();

// Asks that the pages of new host memory be huge ones. It is only advice, and changes no contents.
void prefer_huge_pages(std::byte* data, std::size_t bytes);

class Cpu final : public Device {
 public:
  // A smaller operation stays in the cache of one core.
  static constexpr std::size_t kLeastTeamBytes = 4 << 20;

  explicit Cpu(std::string_view instruction_set = instruction_sets().front(), int threads = 1);
  Memory allocate(std::size_t bytes) override;

  // Says whether the rank's other threads are free, and the work at hand is worth waking them.
  void use_team(bool uses) { uses_team_ = uses && team_.size() > 1; }
  std::size_t threads() const { return uses_team_ ? team_.size() : 1; }
  std::uint64_t parts_helped() const { return team_.parts_helped(); }

  template <class Work>
  void for_each_part(std::size_t parts, const Work& work) {
    if (uses_team_ && parts > 1) return team_.run(std::uint32_t(parts), work);
    for (std::size_t part = 0; part < parts; ++part) work(part);
  }

  // Any thread may call this at any time.
  void run_alone(const Kernel& kernel, const Segment& segment) const {
    launch_alone(kernel, {&segment, 1});
  }

 private:
  void launch(const Kernel& kernel, std::span<const Segment> segments) override;
  void launch_alone(const Kernel& kernel, std::span<const Segment> segments) const;

  void (*launch_)(const Kernel&, std::span<const Segment>) = nullptr;
  Team team_;
  bool uses_team_ = false;
};

}  // namespace rondel
