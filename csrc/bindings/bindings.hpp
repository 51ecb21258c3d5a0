// The parts of the module `rondel._core`. src/rondel/_core.pyi says what each name does.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>

namespace rondel {

namespace nb = nanobind;

using Address = std::uintptr_t;
inline std::byte* at(Address address) { return reinterpret_cast<std::byte*>(address); }

void bind_engine(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_inspection(nb::module_& module);

}  // namespace rondel
