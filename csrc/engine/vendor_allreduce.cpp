#include "engine/vendor_allreduce.hpp"

#include <bit>

#include "device/dispatch.hpp"

namespace rondel {
namespace {

constexpr auto kAllreduce = Vendor::Kind::Allreduce;
constexpr std::size_t kMostPacked = 64 << 20;  // a bucket of the usual size goes in one call

}  // namespace

bool vendor_has_allreduce(const Vendor& vendor, const Combination& combination) {
  const auto [dtype, verb, ranks] = combination;
  if (ranks == 1 || (is_float(dtype) && (verb == Verb::Min || verb == Verb::Max))) return false;
  return vendor.has(kAllreduce, dtype, verb == Verb::Mean ? Verb::Sum : verb);
}

bool vendor_is_faithful(const Combination& combination) {
  return combination.verb != Verb::Mean || combination.dtype != DType::Float16;
}

// Where the vendor has no average, each rank first divides by the next power of two, which is exact
// and keeps the sum from overflowing. The rest of the division follows the sum.
Routine vendor_allreduce(const Path& path, const Buffer& input, const Buffer& output,
                         Combination combination) {
  const auto [dtype, verb, ranks] = combination;
  const bool sums = !path.vendor.has(kAllreduce, dtype, verb);
  const int power = sums ? int(std::bit_ceil(unsigned(ranks))) : 1;
  const Kernel before{.from = dtype, .to = dtype, .factor = 1.0 / power};
  const Kernel after = sums && power != ranks
                           ? Kernel{Verb::Mean, dtype, dtype, power / 2, power / 2, ranks}
                           : Kernel();

  const bool packs = !output.all().contiguous();
  const std::size_t most = std::min(path.vendor.most_bytes(), packs ? kMostPacked : input.bytes());
  const Scratch scratch = packs ? Scratch(path.device, std::min(most, input.bytes())) : Scratch();
  for (std::size_t offset = 0; offset < input.bytes(); offset += most) {
    const std::size_t bytes = std::min(most, input.bytes() - offset);
    const Range out = output.range(offset, bytes);
    const Range work = packs ? scratch.buffer.range(0, bytes) : out;
    Range in = input.range(offset, bytes);
    if (sums || packs || !in.contiguous()) path.device.run(before, work, std::exchange(in, work));
    const Vendor::Call call{
        kAllreduce, in.head().data(),       work.head().data(), bytes / size_of(dtype),
        dtype,      sums ? Verb::Sum : verb};
    co_await vendor_call(path.vendor, call);
    path.device.run(after, out, work, work);
  }
}

Routine vendor_call(Vendor& vendor, Vendor::Call call) {
  if (call.count == 0) co_return;
  vendor.start(call);
  Until finished([&] { return vendor.finished(); });
  co_await finished;
}

}  // namespace rondel
