#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "bindings/handle.hpp"
#include "bindings/stream.hpp"
#include "device/cuda/nvrtc.hpp"

namespace rondel {
namespace {

struct GpuRef {
  std::shared_ptr<GpuAccess> access;
};

cu::Stream stream_at(Address address) { return reinterpret_cast<cu::Stream>(address); }

template <class Owner>
Stream stream_of(const Owner& owner, Address address, bool guards_memory) {
  const cu::Stream stream = stream_at(address);
  return {owner.access, stream, guards_memory, owner.access->gpu.graph_of(stream)};
}

}  // namespace

void bind_gpu(nb::module_& module) {
  using namespace nb::literals;
  using Text = const std::string&;

  nb::class_<GpuRef>(module, "Gpu")
      .def(
          "__init__",
          [](GpuRef* self, int ordinal, Text driver, Text nvrtc, Text transport, Text nccl,
             Text nccl_problem) {
            using GpuTransport = GpuAccess::GpuTransport;
            const GpuTransport requested = transport == "auto"   ? GpuTransport::Auto
                                           : transport == "nccl" ? GpuTransport::Nccl
                                                                 : GpuTransport::Staging;
            const nb::gil_scoped_release released;
            Gpu& gpu = Gpu::open(ordinal, {driver, nvrtc});
            new (self)
                GpuRef{owned_by_this_process(new GpuAccess(gpu, requested, nccl, nccl_problem))};
          },
          "ordinal"_a, "driver"_a, "nvrtc"_a, "transport"_a, "nccl"_a, "nccl_problem"_a)
      .def_prop_ro("nccl_version",
                   [](const GpuRef& self) {
                     return self.access->nccl ? nccl::version_text(self.access->nccl->version) : "";
                   })
      .def("finish_replays",
           [](const GpuRef& self) {
             const nb::gil_scoped_release released;
             if (self.access->watch.has_graph()) self.access->gpu.synchronize();
           })
      .def("stream", &stream_of<GpuRef>, "address"_a, "guards_memory"_a);

  nb::class_<Stream>(module, "Stream")
      .def("stream", &stream_of<Stream>, "address"_a, "guards_memory"_a)
      .def_prop_ro("capture",
                   [](const Stream& self) {
                     return self.graph ? std::optional(self.graph->id) : std::nullopt;
                   })
      .def("synchronize",
           [](const Stream& self) {
             Gpu& gpu = self.access->gpu;
             wait_for_gpu(gpu, gpu.mark(self.stream));
           })
      .def("download",
           [](const Stream& self, Address to, Address from, std::size_t bytes) {
             const nb::gil_scoped_release released;
             self.access->gpu.download(at(to), at(from), bytes, self.stream);
           })
      .def("wait_for", [](const Stream& self, Address other) {
        Gpu& gpu = self.access->gpu;
        gpu.hold(self.stream, gpu.mark(stream_at(other)));
      });

  module.attr("OLDEST_NCCL") = nccl::kOldestVersion;
  module.def("compile_kernels", [](Text nvrtc, int architecture, int driver_major) {
    const auto [cubin, log] = nvrtc::compile_kernels(nvrtc, architecture, driver_major);
    return std::pair(nb::bytes(cubin.data(), cubin.size()), log);
  });
}

}  // namespace rondel
