#include "device/device.hpp"

#include "device/dispatch.hpp"
#include "device/error.hpp"

namespace rondel {

void Device::run(const Kernel& kernel, Range out, Range first, Range second) {
  const std::size_t in_size = size_of(kernel.from);
  const std::size_t out_size = size_of(kernel.to);
  const bool binary = kernel.kernel_op != KernelOp::Convert;
  segments_.clear();
  while (out.bytes() > 0) {
    std::size_t count = std::min(out.head().size() / out_size, first.head().size() / in_size);
    if (binary) count = std::min(count, second.head().size() / in_size);
    if (count == 0) throw Error("a kernel's operands differ in length");
    if (!only_copies(kernel) || out.head().data() != first.head().data()) {
      segments_.push_back({out.head().data(), first.head().data(), second.head().data(), count});
    }
    out.skip(count * out_size);
    first.skip(count * in_size);
    if (binary) second.skip(count * in_size);
  }
  if (!segments_.empty()) launch(kernel, segments_);
}

}  // namespace rondel
