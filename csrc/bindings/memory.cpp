#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>

#include "bindings/bindings.hpp"
#include "memory/host_pool.hpp"

namespace rondel {

void bind_memory(nb::module_& module) {
  module.def("start_host_pool", &start_host_pool);
  module.def("stop_host_pool", &stop_host_pool);
  module.def("count_step_in_host_pool", &count_step_in_host_pool);
  module.def("host_pool_bytes", &host_pool_bytes);
}

}  // namespace rondel
