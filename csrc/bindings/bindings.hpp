// The parts of the module `rondel._core`. src/rondel/_core.pyi says what each name does.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace rondel {

namespace nb = nanobind;

using Address = std::uintptr_t;
inline std::byte* at(Address address) { return reinterpret_cast<std::byte*>(address); }

// Python's objects hold these by value, so that the core never has to release a Python reference.
template <class T>
struct Shared {
  std::shared_ptr<T> pointer;
};

// A forked child has neither the object's thread nor the right to use its links.
template <class T>
std::shared_ptr<T> owned_by_this_process(T* object) {
  return {object, [owner = getpid()](T* dropped) {
            if (getpid() == owner) delete dropped;
          }};
}

void bind_network(nb::module_& module);
void bind_tcp(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_shortcut(nb::module_& module);
void bind_profiler(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_watchdog(nb::module_& module);
void bind_exits(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_windows(nb::module_& module);
void bind_summation(nb::module_& module);
void bind_thin(nb::module_& module);
void bind_inspection(nb::module_& module);

}  // namespace rondel
