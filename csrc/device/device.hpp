// Where memory lives and kernels run. Work takes effect in the order in which it was asked for,
// though not necessarily before the call returns. One thread uses a device at a time.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/buffer.hpp"
#include "device/kernel.hpp"

namespace rondel {

using Memory = std::shared_ptr<std::byte>;

class Device {
 public:
  virtual ~Device() = default;

  // Aligned for every dtype. It may be dropped while work on it is still queued.
  virtual Memory allocate(std::size_t bytes) = 0;
  // The same, for memory that the caller is to read after the operation.
  virtual Memory allocate_result(std::size_t bytes) { return allocate(bytes); }

  // Runs the kernel over ranges with equally many elements, however each is cut into pieces.
  void run(const Kernel& kernel, Range out, Range first, Range second = {});
  void copy(Range out, Range in) { run(Kernel{}, out, in); }

 protected:
  virtual void launch(const Kernel& kernel, std::span<const Segment> segments) = 0;

 private:
  std::vector<Segment> segments_;
};

// Memory of a device, for the length of an operation.
struct Scratch {
  Scratch() = default;
  Scratch(Device& device, std::size_t bytes)
      : memory(device.allocate(bytes)), buffer(memory.get(), bytes) {}
  Memory memory;
  Buffer buffer;
};

}  // namespace rondel
