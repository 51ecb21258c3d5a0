#include "device/thin.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include "bindings/bindings.hpp"

namespace rondel {

void bind_thin(nb::module_& module) {
  module.def(
      "thin_product",
      [](std::string_view instruction_set, int product, bool is_double, std::array<Address, 3> data,
         std::size_t rows, std::size_t columns, std::size_t rank) {
        const auto run = [&]<class T>(T) {
          const auto values = [&](int index) { return reinterpret_cast<T*>(data[index]); };
          multiply(instruction_set, ThinProduct(product),
                   Factored<T>{values(0), values(1), values(2), rows, columns, rank});
        };
        is_double ? run(double()) : run(float());
      },
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace rondel
