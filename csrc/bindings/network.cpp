// The network that a bootstrap hands to the core, and how to make MPI's. tcp.cpp makes the other.
#include "transport/mpi/network.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"

namespace rondel {
namespace {

Shared<Network> mpi_network(std::string module_path, std::size_t handle_bytes,
                            std::map<std::string, MpiLibrary::Handle> handles,
                            MpiLibrary::Handle comm, int any_source) {
  // MPI reduces only these types. Open MPI's narrow integers saturate, some releases compare
  // unsigned ones as signed, and few libraries have 16-bit floats.
  auto library = MpiLibrary::open({module_path,
                                   handle_bytes,
                                   handles.at("BYTE"),
                                   handles.at("IN_PLACE"),
                                   {{DType::Int32, handles.at("INT32_T")},
                                    {DType::Int64, handles.at("INT64_T")},
                                    {DType::Float32, handles.at("FLOAT")},
                                    {DType::Float64, handles.at("DOUBLE")}},
                                   {{KernelOp::Sum, handles.at("SUM")},
                                    {KernelOp::Product, handles.at("PROD")},
                                    {KernelOp::Min, handles.at("MIN")},
                                    {KernelOp::Max, handles.at("MAX")}}});
  return {std::make_shared<MpiNetwork>(std::move(library), comm, any_source)};
}

}  // namespace

void bind_network(nb::module_& module) {
  nb::class_<Shared<Network>>(module, "Network");
  module.def("mpi_network", &mpi_network);
}

}  // namespace rondel
