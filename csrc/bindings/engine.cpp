#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "algorithms/algorithms.hpp"
#include "bindings/group.hpp"
#include "device/instructions.hpp"
#include "engine/diagnostics.hpp"

namespace rondel {
namespace {

using namespace nb::literals;

void bind_descriptions(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("ALLREDUCE", Kind::Allreduce)
      .value("ALLGATHER", Kind::Allgather)
      .value("BROADCAST", Kind::Broadcast)
      .value("REDUCESCATTER", Kind::ReduceScatter)
      .value("ALLTOALL", Kind::Alltoall)
      .value("REDUCE", Kind::Reduce)
      .value("GATHER", Kind::Gather)
      .value("SCATTER", Kind::Scatter)
      .value("TRANSFER", Kind::Transfer)
      .value("BARRIER", Kind::Barrier)
      .value("JOIN", Kind::Join);

  nb::class_<CollectiveSpec>(module, "CollectiveSpec")
      .def(
          "__init__",
          [](CollectiveSpec* self, Kind kind, std::string_view dtype, std::uint64_t item_bytes,
             int op, double prescale, double postscale, std::string_view algorithm,
             std::string_view wire, int root, bool despite_join, bool gives_zeros, bool equal_rows,
             bool in_order) {
            new (self) CollectiveSpec(CollectiveSpec::make(
                kind, {dtype, item_bytes, Reduction(op), prescale, postscale, algorithm, wire, root,
                       despite_join, gives_zeros, equal_rows, in_order}));
          },
          "kind"_a, "dtype"_a = "", "item_bytes"_a = 1, "op"_a = int(Reduction::Sum),
          "prescale"_a = 1.0, "postscale"_a = 1.0, "algorithm"_a = "auto", "wire"_a = "",
          "root"_a = 0, "despite_join"_a = false, "gives_zeros"_a = false, "equal_rows"_a = false,
          "in_order"_a = false);

  nb::class_<Shared<Manifest>>(module, "Manifest")
      .def("__init__", [](Shared<Manifest>* self, std::vector<std::string> entries, Numbers bytes) {
        new (self) Shared<Manifest>{std::make_shared<Manifest>(entries, bytes)};
      });
}

void bind_wiring(nb::module_& module) {
  nb::class_<Shared<SharedMemory>>(module, "SharedMemory")
      .def(
          "__init__",
          [](Shared<SharedMemory>* self, std::size_t bytes,
             const std::optional<std::string>& address) {
            new (self)
                Shared<SharedMemory>{address ? std::make_shared<SharedMemory>(bytes, *address)
                                             : std::make_shared<SharedMemory>(bytes)};
          },
          "bytes"_a, "address"_a = nb::none())
      .def("close_file", [](const Shared<SharedMemory>& self) { self.pointer->close_file(); })
      .def_prop_ro("address",
                   [](const Shared<SharedMemory>& self) { return self.pointer->address(); });

  module.def("memfd_create", [](const std::string& name) {
    const int file = open_memory_file(name);
    if (file >= 0) return file;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });

  module.attr("DOORBELL_BYTES") = sizeof(Doorbell);
  module.def("channel_bytes", [](int rank, std::vector<int> hosts) {
    return HostTransport::channel_bytes(Topology(rank, std::move(hosts)));
  });
}

// In the order of the fields of rondel._timeline.chrome_trace.Span. Times are those of
// time.monotonic_ns.
nb::tuple as_tuple(const Span& span) {
  const auto nanoseconds = [](Clock::time_point time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  };
  const Call& call = span.call;
  nb::object label = nb::none();
  if (const Label* fields = call.label.get())
    label = nb::make_tuple(fields->role, fields->optimizer, fields->bucket, fields->part);
  return nb::make_tuple(
      name_of(call.spec.kind), call.name, call.number, std::string_view(call.spec.dtype),
      call.shape, call.bytes(), call.step, call.site ? *call.site : "", span.is_proxy, span.group,
      span.sequence, nanoseconds(span.accepted), nanoseconds(span.offered),
      nanoseconds(span.agreed), nanoseconds(span.finished), nanoseconds(span.awaited), label);
}

template <class T>
std::shared_ptr<T> pointer_of(const Shared<T>* shared) {
  return shared ? shared->pointer : nullptr;
}

}  // namespace

void bind_engine(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  using WireCosts = std::tuple<double, double, double>;
  using EngineRef = Shared<Engine>;
  bind_descriptions(module);
  bind_wiring(module);

  module.def("rank_list", &rank_list);
  module.def("prefer_huge_pages",
             [](Address data, std::size_t bytes) { prefer_huge_pages(at(data), bytes); });
  module.def("checksum", [](Address data, std::size_t bytes) {
    std::optional<std::uint64_t> sum;
    for_each_instruction_set([&](auto set) {
      if (!sum && set.available()) set.compiled([&] { sum = checksum(at(data), bytes); });
    });
    return std::int64_t(*sum);
  });
  module.def("address_of", [](nb::handle memory) {
    Py_buffer view;
    if (PyObject_GetBuffer(memory.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
    const auto address = reinterpret_cast<Address>(view.buf);
    PyBuffer_Release(&view);
    return address;
  });

  nb::class_<Handle>(module, "Handle")
      .def(
          "wait", [](Handle& self, const Stream* stream) { self.wait(stream); },
          "stream"_a = nb::none())
      .def("block", &Handle::wait_until_done)
      .def_prop_ro("source", [](const Handle& self) { return self.operation().source; })
      .def_prop_ro("over",
                   [](const Handle& self) {
                     Operation& operation = self.operation();
                     operation.polled.store(true, std::memory_order_relaxed);
                     return operation.is_done() && (operation.error || operation.is_over());
                   })
      .def_prop_ro("done", [](const Handle& self) { return self.operation().is_done(); })
      .def_prop_ro("rows", [](const Handle& self) { return self.operation().rows; })
      .def_prop_ro("last_to_join", [](const Handle& self) { return self.operation().last_to_join; })
      .def_prop_ro("absent", [](const Handle& self) { return self.operation().absent; })
      .def_prop_ro("flags",
                   [](const Handle& self) {
                     const Numbers& flags = self.operation().flags;
                     return nb::bytes(flags.data(), 8 * flags.size());
                   })
      .def("extend", &Handle::extend)
      .def("copy_result", [](Handle& self, Address to) { self.copy_result(at(to)); });

  nb::class_<GroupRef>(module, "Group")
      .def("start", &GroupRef::start, "spec"_a, "name"_a.none(), "shape"_a, "input"_a, "output"_a,
           "owners"_a.none(), "wait"_a, "stream"_a = nb::none(), "splits"_a = nb::none(),
           "room"_a = nb::none())
      .def("leave", &GroupRef::leave, "how"_a, "exit_status"_a = 0)
      .def("start_many", &GroupRef::start_many, "spec"_a, "name"_a.none(), "manifest"_a,
           "addresses"_a, "owners"_a, "step"_a = -1, "flags"_a = nb::bytes(""),
           "stream"_a = nb::none(), "shares"_a = Numbers(), "results"_a = std::vector<Address>());

  module.def("receive_from_any", &receive_from_any, "senders"_a, "name"_a, "shape"_a, "address"_a,
             "owners"_a, "stream"_a.none());
  module.def("is_calling_thread", &is_calling_thread);
  module.def("count_this_thread", &count_this_thread);
  module.def("work_in_background", &work_in_background);

  nb::class_<EngineRef>(module, "Engine")
      .def(
          "__init__",
          [](EngineRef* self, const Shared<SharedMemory>& doorbells, int own_doorbell,
             bool may_spin, int threads) {
            new (self) EngineRef{owned_by_this_process(
                new Engine(doorbells.pointer, own_doorbell, may_spin, threads))};
          },
          "doorbells"_a, "own_doorbell"_a, "may_spin"_a, "threads"_a = 1)
      .def(
          "add_group",
          [](const EngineRef& self, std::uint64_t id, std::vector<int> ranks, int rank,
             std::vector<int> hosts, const Shared<SharedMemory>* channels, std::size_t offset,
             std::vector<int> doorbells, const Shared<Network>* network,
             std::vector<int> network_ranks, std::vector<int> nodes, int servers,
             const Shared<Network>* servers_network) {
            nodes.resize(doorbells.size(), -1);
            const Wiring wiring{pointer_of(channels),
                                offset,
                                doorbells,
                                nodes,
                                pointer_of(network),
                                network_ranks,
                                pointer_of(servers_network)};
            const nb::gil_scoped_release released;
            return GroupRef{self.pointer,
                            self.pointer->add_group({rank, hosts, servers}, {id, ranks}, wiring)};
          },
          "id"_a, "ranks"_a, "rank"_a, "hosts"_a, "channels"_a.none(), "offset"_a, "doorbells"_a,
          "network"_a.none(), "network_ranks"_a, "nodes"_a = std::vector<int>(), "servers"_a = 0,
          "servers_network"_a = nb::none())
      .def(
          "set_tuning",
          [](const EngineRef& self, WireCosts within, WireCosts across, int ranks,
             const std::vector<std::tuple<std::uint64_t, int>>& winners) {
            Tuning tuning{{std::make_from_tuple<Wire>(within), std::make_from_tuple<Wire>(across)},
                          ranks,
                          {}};
            for (const auto& [least_bytes, index] : winners) {
              if (std::size_t(index) >= allreduces().size())
                throw nb::value_error("no such algorithm");
              tuning.winners.push_back({least_bytes, allreduces()[index]});
            }
            self.pointer->set_tuning(std::move(tuning));
          },
          WithoutGil())
      .def(
          "trace",
          [](const EngineRef& self, bool on) {
            std::vector<Span> spans;
            {
              const nb::gil_scoped_release released;
              spans = self.pointer->trace(on);
            }
            nb::list tuples;
            for (const Span& span : spans) tuples.append(as_tuple(span));
            return tuples;
          },
          "on"_a)
      .def(
          "stop", [](const EngineRef& self) { self.pointer->stop(); }, WithoutGil())
      .def(
          "is_broken", [](const EngineRef& self) { return self.pointer->is_broken(); },
          WithoutGil())
      .def(
          "statistics", [](const EngineRef& self) { return self.pointer->statistics(); },
          WithoutGil());
}

}  // namespace rondel
