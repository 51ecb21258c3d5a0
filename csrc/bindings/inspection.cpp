// The pure parts of the core, laid open so that tests can prove them without a job.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "algorithms/algorithms.hpp"
#include "algorithms/simulation.hpp"
#include "bindings/bindings.hpp"
#include "bindings/stream.hpp"
#include "device/cpu.hpp"
#include "device/dispatch.hpp"

namespace rondel {
namespace {

using namespace nb::literals;

Schedule schedule_of(std::string_view name, const Topology& topology,
                     const std::vector<std::uint64_t>& counts, int root) {
  for (const Allreduce* algorithm : allreduces()) {
    if (algorithm->name == name) return algorithm->schedule(topology, counts.at(0));
  }
  if (name == "chain broadcast") return broadcast(topology, counts.at(0), root, 1);
  if (name == "tree broadcast") return broadcast(topology, counts.at(0), root, 2);
  if (name == "chain reduce") return reduce(topology, counts.at(0), root, 1);
  if (name == "tree reduce") return reduce(topology, counts.at(0), root, 2);
  if (name == "allgather") return allgather(topology, counts);
  if (name == "reducescatter") return reduce_scatter(topology, counts);
  if (name == "gather shares") return gather_shares(topology, counts);
  if (name == "reduce shares") return reduce_shares(topology, counts);
  if (name == "alltoall") {  // the counts are a matrix, with a row for each sender
    const int n = topology.size(), rank = topology.rank();
    std::vector<std::uint64_t> sent, received;
    for (int peer = 0; peer < n; ++peer) {
      sent.push_back(counts.at(rank * n + peer));
      received.push_back(counts.at(peer * n + rank));
    }
    return alltoall(topology, sent, received);
  }
  throw nb::value_error("unknown schedule");
}

// Tells whether the hosts are numbered from 0, in order of appearance.
bool are_numbered(const std::vector<int>& hosts) {
  int count = 0;
  for (const int host : hosts) {
    if (host < 0 || host > count) return false;
    count += host == count;
  }
  return count > 0;
}

template <class T>
nb::bytes raw(const std::vector<T>& items) {
  return nb::bytes(items.data(), items.size() * sizeof(T));
}

}  // namespace

void bind_inspection(nb::module_& module) {
  module.def("instruction_sets", &instruction_sets);

  module.def("allreduce_algorithms", [] {
    std::vector<std::string_view> names;
    for (const Allreduce* algorithm : allreduces()) names.push_back(algorithm->name);
    return names;
  });

  module.def(
      "cheapest_allreduce",
      [](std::vector<int> hosts, std::uint64_t bytes, int servers) {
        return cheapest_allreduce(Topology(0, std::move(hosts), servers), bytes).name;
      },
      "hosts"_a, "bytes"_a, "servers"_a = 0);
  module.attr("ASSUMED_COSTS") =
      nb::make_tuple(nb::make_tuple(kAssumedCosts.within.latency, kAssumedCosts.within.gap,
                                    kAssumedCosts.within.per_byte),
                     nb::make_tuple(kAssumedCosts.across.latency, kAssumedCosts.across.gap,
                                    kAssumedCosts.across.per_byte));

  // Returns the most steps that any algorithm has for one rank.
  module.def("rehearse_planning", [](std::vector<int> hosts) {
    const Topology topology(0, std::move(hosts));
    std::size_t most = 0;
    for (const Allreduce* algorithm : allreduces()) {
      algorithm->seconds(topology, kAssumedCosts, 1 << 30);
      most = std::max(most, algorithm->schedule(topology, 1 << 28).steps.size());
    }
    return most;
  });

  using Costs = std::tuple<double, double, double>;
  module.def("simulate", [](int algorithm, const std::vector<int>& hosts, Costs within,
                            Costs across, std::uint64_t bytes) {
    const CostModel costs{std::make_from_tuple<Wire>(within), std::make_from_tuple<Wire>(across)};
    if (std::size_t(algorithm) >= allreduces().size() || hosts.size() > 1 << 16 ||
        !are_numbered(hosts))
      throw nb::value_error("no such job can be simulated");
    const nb::gil_scoped_release released;
    return simulate(*allreduces()[algorithm], hosts, costs, bytes);
  });

  module.def(
      "schedules",
      [](std::string_view name, const std::vector<int>& hosts,
         const std::vector<std::uint64_t>& counts, int root, int servers) {
        nb::list all;
        for (int rank = 0; rank < int(hosts.size()) + servers; ++rank) {
          const Schedule schedule = schedule_of(name, Topology(rank, hosts, servers), counts, root);
          all.append(nb::make_tuple(raw(schedule.blocks), raw(schedule.steps)));
        }
        return all;
      },
      "name"_a, "hosts"_a, "counts"_a, "root"_a = 0, "servers"_a = 0);

  module.def(
      "run_kernel",
      [](nb::handle processor, int kernel_op, int from, int to, std::uint64_t count, Address out,
         Address first, Address second, std::tuple<int, int, int> weights, double factor) {
        const auto [first_weight, second_weight, divisor] = weights;
        const Kernel kernel{KernelOp(kernel_op), DType(from), DType(to), first_weight,
                            second_weight,       divisor,     factor};
        const std::size_t bytes = count * size_of(kernel.from);
        const auto run = [&](Device& device) {
          device.run(kernel, {at(out), count * size_of(kernel.to)}, {at(first), bytes},
                     {at(second), bytes});
        };
        if (nb::isinstance<nb::str>(processor)) {
          Cpu cpu(nb::cast<std::string>(processor));
          return run(cpu);
        }
        const Stream& caller = nb::cast<const Stream&>(processor);
        const Gpu::Redirection redirection(caller.stream);
        run(caller.access->gpu);
      },
      "processor"_a, "kernel_op"_a, "from_type"_a, "to_type"_a, "count"_a, "out"_a, "first"_a,
      "second"_a = 0, "weights"_a = std::tuple(1, 1, 1), "factor"_a = 1.0);
}

}  // namespace rondel
