#include "engine/summation.hpp"

#include <nanobind/stl/vector.h>

#include "bindings/bindings.hpp"

namespace rondel {

void bind_summation(nb::module_& module) {
  module.def("serve_sums", [](int rank, std::vector<int> hosts, int servers,
                              const Shared<Network>& network, int threads) {
    // After a failure MPI may go on writing into the server's memory, so only a good end frees it.
    auto* const server = new Server({rank, std::move(hosts), servers}, network.pointer, threads);
    const auto serve = [&] {
      const nb::gil_scoped_release released;
      return server->serve(std::chrono::milliseconds(50));
    };
    while (!serve()) {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
    delete server;
  });
}

}  // namespace rondel
