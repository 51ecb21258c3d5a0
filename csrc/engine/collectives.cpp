#include "engine/collectives.hpp"

#include <numeric>

#include "algorithms/algorithms.hpp"
#include "device/dispatch.hpp"
#include "engine/adasum.hpp"
#include "engine/in_windows.hpp"
#include "engine/join.hpp"
#include "engine/on_gpu.hpp"
#include "engine/opening.hpp"
#include "engine/summation.hpp"
#include "engine/vendor_calls.hpp"

namespace rondel {
namespace {

bool prefers_vendor(const Path& path, Vendor::Kind kind, const Combination& combination = {}) {
  return path.vendor_is_faster && vendor_is_faithful(combination) &&
         path.vendor.has(kind, combination.dtype, combination.kernel_op);
}

bool all_equal(const std::vector<std::uint64_t>& counts) {
  return std::ranges::count(counts, counts[0]) == std::ssize(counts);
}

std::byte* start_of(const Buffer& buffer) { return buffer.all().head().data(); }

// Null stands for the vendor's.
const Allreduce* choose_allreduce(const CollectiveSpec& spec, std::uint64_t bytes,
                                  const Topology& topology, const Context& context,
                                  const Path& path) {
  if (spec.algorithm >= 0) return allreduces()[spec.algorithm];
  const Combination combination = combination_of(spec, context);
  const bool offered = vendor_has_allreduce(path.vendor, combination);
  if (spec.algorithm == CollectiveSpec::kVendor) return offered ? nullptr : &kRing;
  if (offered && path.vendor_is_faster && vendor_is_faithful(combination)) return nullptr;
  return &cheapest_allreduce(topology, bytes);
}

Routine allreduce(Operation& operation, const Context& context, const Path& path) {
  const CollectiveSpec& spec = operation.call.spec;
  const Combination combination = combination_of(spec, context);
  const std::uint64_t bytes = wire_bytes(spec, operation.input);
  std::optional<Topology> among_ranks;  // The servers add only host memory.
  if (operation.call.on_gpu && context.topology.servers() > 0)
    among_ranks = context.topology.without_servers();
  const Topology& topology = among_ranks ? *among_ranks : context.topology;
  const Allreduce* algorithm =
      operation.is_alike ? &kDirect : choose_allreduce(spec, bytes, topology, context, path);
  ++context.counters
        .allreduces[algorithm ? algorithm->name : algorithm_name(CollectiveSpec::kVendor)];

  const Scratch scratch = spec.wire != spec.scalar ? Scratch(path.device, bytes) : Scratch();
  const Buffer& work = scratch.memory ? scratch.buffer : operation.output;
  const bool converts = !only_copies(to_wire(spec));
  if (converts) path.device.run(to_wire(spec), work.all(), operation.input.all());
  const Buffer& input = converts ? work : operation.input;
  if (operation.is_alike) {
    ++context.counters.in_windows;
    co_await reduce_in_windows(operation, context);
  } else if (algorithm) {
    const std::uint64_t count = bytes / size_of(spec.wire);
    if (algorithm == &kServers) {
      const Order order{count, combination};
      co_await send_order(order, topology, path.executor);
    }
    path.executor.start(algorithm->schedule(topology, count), input, work, combination);
    co_await path.executor;
  } else {
    const bool is_gradient = operation.call.step >= 0;
    co_await vendor_allreduce(path, input, work, combination, is_gradient);
  }
  path.device.run(from_wire(operation, combination.ranks), operation.output.all(), work.all());
}

// Data on a GPU comes to the host for it.
Routine run_adasum(Operation& operation, const Context& context, const Path& path) {
  const CollectiveSpec& spec = operation.call.spec;
  const std::uint64_t bytes = wire_bytes(spec, operation.input);
  Gpu* const gpu = operation.call.on_gpu ? &operation.access->gpu : nullptr;
  const Memory memory = gpu ? gpu->allocate_pinned(bytes) : path.device.allocate(bytes);
  const Range work(memory.get(), bytes);
  path.device.run(to_wire(spec), work, operation.input.all());
  if (gpu) {
    const Event packed = gpu->mark(gpu->stream());
    Until on_host([&] { return gpu->has_reached(packed); });
    co_await on_host;
  }
  const Topology& topology = context.topology;
  co_await adasum(operation.call, work.head(), context.host, topology.rank(), topology.size());
  path.device.run(from_wire(operation, topology.size()), operation.output.all(), work);
}

Routine run_reduce_scatter(Operation& operation, const Context& context, const Path& path) {
  const CollectiveSpec& spec = operation.call.spec;
  const Combination combination = combination_of(spec, context);
  std::vector<std::uint64_t> counts = split(operation.call.shape[0], combination.ranks);
  for (std::uint64_t& count : counts) count *= operation.call.row_bytes() / size_of(spec.scalar);

  Scratch converted, reduced;
  if (!only_copies(to_wire(spec))) {
    converted = Scratch(path.device, wire_bytes(spec, operation.input));
    path.device.run(to_wire(spec), converted.buffer.all(), operation.input.all());
  }
  if (spec.wire != spec.scalar) reduced = Scratch(path.device, wire_bytes(spec, operation.output));
  const Buffer& input = converted.memory ? converted.buffer : operation.input;
  const Buffer& result = reduced.memory ? reduced.buffer : operation.output;
  constexpr auto kKind = Vendor::Kind::ReduceScatter;
  if (all_equal(counts) && prefers_vendor(path, kKind, combination)) {
    const Vendor::Call call{kKind,     start_of(input), start_of(result),
                            counts[0], spec.wire,       spec.kernel_op};
    co_await vendor_call(path.vendor, call);
  } else {
    path.executor.start(reduce_scatter(context.topology, counts), input, result, combination);
    co_await path.executor;
  }
  path.device.run(from_wire(operation, combination.ranks), operation.output.all(), result.all());
}

Routine run_reduce(Operation& operation, const Context& context, const Path& path) {
  const CollectiveSpec& spec = operation.call.spec;
  const Topology& topology = context.topology;
  const std::uint64_t bytes = wire_bytes(spec, operation.input);
  Schedule schedule =
      reduce(topology, bytes / size_of(spec.wire), spec.root, cheapest_fanout(topology, bytes));
  const bool is_root = topology.rank() == spec.root, converts = !only_copies(to_wire(spec));
  const bool needs_room =
      is_root ? spec.wire != spec.scalar : converts || schedule.blocks[0].output != kNowhere;
  const Scratch scratch = needs_room ? Scratch(path.device, bytes) : Scratch();
  const Buffer& work = needs_room ? scratch.buffer : operation.output;
  if (converts) path.device.run(to_wire(spec), work.all(), operation.input.all());
  path.executor.start(std::move(schedule), converts ? work : operation.input, work,
                      combination_of(spec, context));
  co_await path.executor;
  if (is_root)
    path.device.run(from_wire(operation, topology.size()), operation.output.all(), work.all());
}

std::vector<std::uint64_t> in_bytes(std::vector<std::uint64_t> rows, const Call& call) {
  for (std::uint64_t& count : rows) count *= call.row_bytes();
  return rows;
}

// Returns the bytes that come from each rank.
std::vector<std::uint64_t> make_room(Operation& operation, Device& device) {
  std::vector<std::uint64_t> counts = in_bytes(operation.rows, operation.call);
  const std::uint64_t bytes = std::reduce(counts.begin(), counts.end());
  if (bytes != operation.output.bytes()) {
    operation.spill = device.allocate_result(bytes);
    operation.output = Buffer(operation.spill.get(), bytes);
  }
  return counts;
}

// A gather or a scatter is this too, with nothing to send between most ranks.
Routine send_splits(Operation& operation, const Context& context, const Path& path) {
  const std::vector<std::uint64_t> received = make_room(operation, path.device);
  path.executor.start(
      alltoall(context.topology, in_bytes(operation.splits, operation.call), received),
      operation.input, operation.output);
  co_await path.executor;
}

Routine run_alltoall(Operation& operation, const Context& context, const Path& path) {
  const Topology& topology = context.topology;
  operation.rows.resize(topology.size());
  const auto buffer_of = [](std::vector<std::uint64_t>& numbers) {
    return Buffer(reinterpret_cast<std::byte*>(numbers.data()), 8 * numbers.size());
  };
  const Buffer splits = buffer_of(operation.splits), rows = buffer_of(operation.rows);
  if (operation.is_alike) {
    operation.rows = operation.splits;
  } else {
    const std::vector<std::uint64_t> one_number(topology.size(), 8);
    context.host.executor.start(alltoall(topology, one_number, one_number), splits, rows);
    co_await context.host.executor;
  }
  co_await send_splits(operation, context, path);
}

Routine gather_rows(Operation& operation, const Context& context, const Path& path) {
  const std::vector<std::uint64_t> counts = make_room(operation, path.device);
  constexpr auto kKind = Vendor::Kind::Allgather;
  if (all_equal(counts) && prefers_vendor(path, kKind)) {
    const Vendor::Call call{kKind, start_of(operation.input), start_of(operation.output),
                            counts[0]};
    co_await vendor_call(path.vendor, call);
  } else {
    path.executor.start(allgather(context.topology, counts), operation.input, operation.output);
    co_await path.executor;
  }
}

// Each rank's share lies in its place already.
Routine run_allgather_shares(Operation& operation, const Context& context, const Path& path) {
  if (prefers_vendor(path, Vendor::Kind::Broadcast)) {
    co_await vendor_broadcasts(path, operation.output, operation.splits, context.topology.rank());
    co_return;
  }
  path.executor.start(gather_shares(context.topology, operation.splits), operation.output,
                      operation.output);
  co_await path.executor;
}

// The vendor takes equal shares in one piece of memory, so the shares are packed and padded.
Routine reduce_padded_shares(Operation& operation, const Context& context, const Path& path,
                             std::uint64_t count) {
  const CollectiveSpec& spec = operation.call.spec;
  const int ranks = context.topology.size(), rank = context.topology.rank();
  const std::uint64_t room = count * size_of(spec.wire);
  const std::vector<Block> shares = consecutive(operation.splits);
  const Scratch scratch(path.device, ranks * room);
  const auto packed = [&](int owner) {
    const std::uint64_t bytes = shares[owner].count / size_of(spec.scalar) * size_of(spec.wire);
    return scratch.buffer.range(owner * room, bytes);
  };
  for (int owner = 0; owner < ranks; ++owner) {
    const Block& share = shares[owner];
    path.device.run(to_wire(spec), packed(owner), operation.input.range(share.input, share.count));
  }
  std::byte* const start = start_of(scratch.buffer);
  const Vendor::Call call{
      Vendor::Kind::ReduceScatter, start, start + rank * room, count, spec.wire, spec.kernel_op};
  co_await vendor_call(path.vendor, call);
  path.device.run(from_wire(operation, ranks),
                  operation.output.range(shares[rank].output, shares[rank].count), packed(rank));
}

// Each rank gets the result of its own share. The other shares are left with no meaning.
Routine run_reduce_shares(Operation& operation, const Context& context, const Path& path) {
  const CollectiveSpec& spec = operation.call.spec;
  const Combination combination = combination_of(spec, context);
  std::vector<std::uint64_t> counts = operation.splits;
  for (std::uint64_t& count : counts) count /= size_of(spec.scalar);
  const std::uint64_t padded = (std::ranges::max(counts) + kGrain - 1) / kGrain * kGrain;
  const bool are_even =
      2 * padded * counts.size() <= 3 * std::reduce(counts.begin(), counts.end()) && padded > 0;
  if (are_even && prefers_vendor(path, Vendor::Kind::ReduceScatter, combination)) {
    co_await reduce_padded_shares(operation, context, path, padded);
    co_return;
  }
  const Scratch scratch = spec.wire != spec.scalar
                              ? Scratch(path.device, wire_bytes(spec, operation.input))
                              : Scratch();
  const Buffer& work = scratch.memory ? scratch.buffer : operation.output;
  const bool converts = !only_copies(to_wire(spec));
  if (converts) path.device.run(to_wire(spec), work.all(), operation.input.all());
  path.executor.start(reduce_shares(context.topology, counts), converts ? work : operation.input,
                      work, combination);
  co_await path.executor;
  const Block own = consecutive(counts)[context.topology.rank()];
  const auto own_part = [&](const Buffer& buffer, DType dtype) {
    return buffer.range(own.output * size_of(dtype), own.count * size_of(dtype));
  };
  path.device.run(from_wire(operation, combination.ranks), own_part(operation.output, spec.scalar),
                  own_part(work, spec.wire));
}

Routine run_broadcast(Operation& operation, const Context& context, const Path& path) {
  const int root = operation.call.spec.root;
  const std::uint64_t bytes = operation.output.bytes();
  constexpr auto kKind = Vendor::Kind::Broadcast;
  if (operation.output.all().contiguous() && prefers_vendor(path, kKind)) {
    const Vendor::Call call{.kind = kKind,
                            .input = start_of(operation.input),
                            .output = start_of(operation.output),
                            .count = bytes,
                            .root = root};
    co_await vendor_call(path.vendor, call);
  } else if (prefers_vendor(path, kKind)) {  // a call on many tensors is in place
    std::vector<std::uint64_t> shares(root + 1);
    shares[root] = bytes;
    co_await vendor_broadcasts(path, operation.output, shares, context.topology.rank());
  } else {
    const int fanout = cheapest_fanout(context.topology, bytes);
    path.executor.start(broadcast(context.topology, bytes, root, fanout), operation.input,
                        operation.output);
    co_await path.executor;
  }
}

Routine move_data(Operation& operation, const Context& context, const Path& path) {
  switch (operation.call.spec.kind) {
    case Kind::Allreduce:
      return operation.call.spec.reduction == Reduction::Adasum
                 ? run_adasum(operation, context, path)
                 : allreduce(operation, context, path);
    case Kind::Alltoall:
      return run_alltoall(operation, context, path);
    case Kind::Gather:
    case Kind::Scatter:
      return send_splits(operation, context, path);
    case Kind::Reduce:
      return run_reduce(operation, context, path);
    case Kind::Allgather:
      return operation.call.manifest ? run_allgather_shares(operation, context, path)
                                     : gather_rows(operation, context, path);
    case Kind::Broadcast:
    case Kind::Transfer:
      return run_broadcast(operation, context, path);
    default:
      return operation.call.manifest ? run_reduce_shares(operation, context, path)
                                     : run_reduce_scatter(operation, context, path);
  }
}

}  // namespace

Routine perform(Operation& operation, const Context& context) {
  if (operation.call.is_probe) {  // The other rank never agrees, so the two will negotiate.
    context.exchange.open(operation.call.signature());
    co_await context.exchange;
    co_return;
  }
  if (operation.is_proxy && !operation.call.on_gpu) fill_on_host(operation, context.host.device);
  if (context.is_traced) operation.offered = Clock::now();
  const bool is_whole = rides(operation, context) || !operation.call.spec.carries_data();
  if (!std::exchange(operation.is_offered, false)) open_exchange(operation, context);
  co_await context.exchange;
  if (!context.exchange.agreed()) co_return;
  operation.is_running = true;
  if (context.is_traced) operation.agreed = Clock::now();
  read_exchange(operation, context, is_whole);
  if (operation.call.spec.kind == Kind::Leave) {
    const Order stop;
    co_await send_order(stop, context.topology, context.host.executor);
    co_await close_gpus(context);
  } else if (operation.call.spec.kind == Kind::Join) {
    co_await find_last(operation, context.exchange, context.topology);
  } else if (operation.call.on_gpu) {
    co_await queue_on_gpu(operation, context, move_data);
  } else if (!is_whole) {
    co_await move_data(operation, context, context.host);
  }
}

}  // namespace rondel
