#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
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
  if (owner.access->gpu.is_capturing(stream_at(address))) {
    throw nb::value_error(
        "a collective cannot be captured in a CUDA graph. Capture the forward and backward passes "
        "alone, as torch.cuda.make_graphed_callables does.");
  }
  return {owner.access, stream_at(address), guards_memory};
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
            using Wish = GpuAccess::Wish;
            const Wish wish = transport == "auto"   ? Wish::Auto
                              : transport == "nccl" ? Wish::Nccl
                                                    : Wish::Staging;
            const nb::gil_scoped_release released;
            Gpu& gpu = Gpu::open(ordinal, {driver, nvrtc});
            new (self) GpuRef{std::make_shared<GpuAccess>(gpu, wish, nccl, nccl_problem)};
          },
          "ordinal"_a, "driver"_a, "nvrtc"_a, "transport"_a, "nccl"_a, "nccl_problem"_a)
      .def_prop_ro("nccl_version",
                   [](const GpuRef& self) {
                     return self.access->nccl ? nccl::version_text(self.access->nccl->version) : "";
                   })
      .def("stream", &stream_of<GpuRef>, "address"_a, "guards_memory"_a);

  nb::class_<Stream>(module, "Stream")
      .def("stream", &stream_of<Stream>, "address"_a, "guards_memory"_a)
      .def("wait_for", [](const Stream& self, Address other) {
        const Gpu& gpu = self.access->gpu;
        gpu.hold(self.stream, gpu.mark(stream_at(other)));
      });

  module.def("compile_kernels", [](Text nvrtc, int architecture, int driver_major) {
    const auto [cubin, log] = nvrtc::compile_kernels(nvrtc, architecture, driver_major);
    return std::pair(nb::bytes(cubin.data(), cubin.size()), log);
  });
}

}  // namespace rondel
