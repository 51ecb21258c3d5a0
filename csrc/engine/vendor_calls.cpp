#include "engine/vendor_calls.hpp"

#include <bit>

#include "device/dispatch.hpp"

namespace rondel {
namespace {

constexpr auto kAllreduce = Vendor::Kind::Allreduce;
constexpr std::size_t kMostPacked = 64 << 20;  // a bucket of the usual size goes in one call
// Below this size, two passes over a tensor take less time than one more call in a group does.
constexpr std::size_t kLargeBytes = 1 << 20;

// The pieces of memory that go to the vendor as one group of calls.
struct Fusion {
  struct Run {  // of small pieces that have the same root
    std::size_t offset, bytes;
    int root;
  };
  Buffer large, small;
  std::vector<Run> large_runs, small_runs;

  // One call for each run, in place. The small pieces must have been packed.
  std::vector<Vendor::Call> calls(Vendor::Call call, const Buffer& packed) const {
    std::vector<Vendor::Call> all;
    const auto add = [&](const Buffer& buffer, const Run& run) {
      call.input = call.output = buffer.range(run.offset, run.bytes).head().data();
      call.count = run.bytes / size_of(call.dtype);
      call.root = run.root;
      all.push_back(call);
    };
    for (const Run& run : large_runs) add(large, run);
    for (const Run& run : small_runs) add(packed, run);
    return all;
  }
};

// `shares` has the bytes of each root in turn.
std::vector<Fusion> fuse(const Buffer& buffer, std::span<const std::uint64_t> shares) {
  std::vector<Fusion> fusions;
  std::size_t offset = 0;
  for (int root = 0; root < std::ssize(shares); offset += shares[root++]) {
    if (shares[root] == 0) continue;
    for (Range rest = buffer.range(offset, shares[root]); rest.bytes() > 0;) {
      const Piece piece = rest.head();
      rest.skip(piece.size());
      if (fusions.empty() || fusions.back().small.bytes() + kLargeBytes > kMostPacked)
        fusions.emplace_back();
      auto& [large, small, large_runs, small_runs] = fusions.back();
      if (piece.size() >= kLargeBytes || piece.size() == shares[root]) {
        large_runs.push_back({large.bytes(), piece.size(), root});
        large.append(piece);
        continue;
      }
      if (small_runs.empty() || small_runs.back().root != root)
        small_runs.push_back({small.bytes(), 0, root});
      small_runs.back().bytes += piece.size();
      small.append(piece);
    }
  }
  return fusions;
}

Scratch room_to_pack(Device& device, const Fusion& fusion) {
  return fusion.small.bytes() > 0 ? Scratch(device, fusion.small.bytes()) : Scratch();
}

Routine vendor_calls(Vendor& vendor, std::span<const Vendor::Call> calls) {
  vendor.start(calls);
  Until finished([&] { return vendor.finished(); });
  co_await finished;
}

// `before` and `after` are the kernels on either side of the vendor's reduction.
Routine fused_allreduce(const Path& path, const Buffer& buffer, Vendor::Call call, Kernel before,
                        Kernel after) {
  const std::uint64_t bytes = buffer.bytes();
  const std::vector<Fusion> fusions = fuse(buffer, {&bytes, 1});
  for (const Fusion& fusion : fusions) {
    const Scratch scratch = room_to_pack(path.device, fusion);
    const Range large = fusion.large.all(), packed = scratch.buffer.all();
    path.device.run(before, large, large);  // nothing to do unless it scales
    path.device.run(before, packed, fusion.small.all());
    const std::vector<Vendor::Call> calls = fusion.calls(call, scratch.buffer);
    co_await vendor_calls(path.vendor, calls);
    path.device.run(after, large, large, large);
    path.device.run(after, fusion.small.all(), packed, packed);
  }
}

}  // namespace

bool vendor_has_allreduce(const Vendor& vendor, const Combination& combination) {
  const auto [dtype, kernel_op, ranks] = combination;
  if (ranks == 1 || (is_float(dtype) && (kernel_op == KernelOp::Min || kernel_op == KernelOp::Max)))
    return false;
  return vendor.has(kAllreduce, dtype, kernel_op == KernelOp::Mean ? KernelOp::Sum : kernel_op);
}

bool vendor_is_faithful(const Combination& combination) {
  return combination.kernel_op != KernelOp::Mean || combination.dtype != DType::Float16;
}

// Where the vendor has no average, each rank first divides by the next power of two, which is exact
// and keeps the sum from overflowing. The rest of the division follows the sum.
Routine vendor_allreduce(const Path& path, const Buffer& input, const Buffer& output,
                         Combination combination, bool may_round) {
  const auto [dtype, kernel_op, ranks] = combination;
  const bool sums = !path.vendor.has(kAllreduce, dtype, kernel_op) &&
                    !(may_round && path.vendor.has_rounded_mean(dtype));
  const int power = sums ? int(std::bit_ceil(unsigned(ranks))) : 1;
  const Kernel before{.from = dtype, .to = dtype, .factor = 1.0 / power};
  const Kernel after = sums && power != ranks
                           ? Kernel{KernelOp::Mean, dtype, dtype, power / 2, power / 2, ranks}
                           : Kernel();

  const bool packs = !output.all().contiguous();
  if (packs && path.vendor.fuses()) {
    const Vendor::Call call{kAllreduce, nullptr, nullptr,
                            0,          dtype,   sums ? KernelOp::Sum : kernel_op};
    co_await fused_allreduce(path, output, call, before, after);
    co_return;
  }
  const std::size_t most = std::min(path.vendor.most_bytes(), packs ? kMostPacked : input.bytes());
  const Scratch scratch = packs ? Scratch(path.device, std::min(most, input.bytes())) : Scratch();
  for (std::size_t offset = 0; offset < input.bytes(); offset += most) {
    const std::size_t bytes = std::min(most, input.bytes() - offset);
    const Range out = output.range(offset, bytes);
    const Range work = packs ? scratch.buffer.range(0, bytes) : out;
    Range in = input.range(offset, bytes);
    if (sums || packs || !in.contiguous()) path.device.run(before, work, std::exchange(in, work));
    const Vendor::Call call{kAllreduce,
                            in.head().data(),
                            work.head().data(),
                            bytes / size_of(dtype),
                            dtype,
                            sums ? KernelOp::Sum : kernel_op};
    co_await vendor_call(path.vendor, call);
    path.device.run(after, out, work, work);
  }
}

Routine vendor_broadcasts(const Path& path, const Buffer& buffer, std::vector<std::uint64_t> shares,
                          int own_rank) {
  const std::vector<Fusion> fusions = fuse(buffer, shares);
  for (const Fusion& fusion : fusions) {
    const Scratch scratch = room_to_pack(path.device, fusion);
    const Buffer &small = fusion.small, &packed = scratch.buffer;
    const auto found = std::ranges::find(fusion.small_runs, own_rank, &Fusion::Run::root);
    const Fusion::Run own = found == fusion.small_runs.end() ? Fusion::Run{} : *found;
    path.device.copy(packed.range(own.offset, own.bytes), small.range(own.offset, own.bytes));
    const std::vector<Vendor::Call> calls =
        fusion.calls({Vendor::Kind::Broadcast, nullptr, nullptr, 0}, packed);
    co_await vendor_calls(path.vendor, calls);
    const std::size_t end = own.offset + own.bytes, rest = small.bytes() - end;
    path.device.copy(small.range(0, own.offset), packed.range(0, own.offset));
    path.device.copy(small.range(end, rest), packed.range(end, rest));
  }
}

Routine vendor_call(Vendor& vendor, Vendor::Call call) {
  if (call.count > 0) co_await vendor_calls(vendor, {&call, 1});
}

}  // namespace rondel
