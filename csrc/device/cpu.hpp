// Kernels on the host, compiled once for each instruction set and chosen at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/device.hpp"

namespace rondel {

// The instruction sets that this processor has kernels for, best first.
std::vector<std::string> instruction_sets();

// Asks that the pages of new host memory be huge ones. It is only advice, and changes no contents.
void prefer_huge_pages(std::byte* data, std::size_t bytes);

class Cpu final : public Device {
 public:
  explicit Cpu(std::string_view instruction_set = instruction_sets().front());
  Memory allocate(std::size_t bytes) override;

 private:
  void launch(const Kernel& kernel, std::span<const Segment> segments) override;

  void (*launch_)(const Kernel&, std::span<const Segment>) = nullptr;
};

}  // namespace rondel
