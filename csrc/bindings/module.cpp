#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/bindings.hpp"
#include "bindings/call_site.hpp"
#include "bindings/dlpack.hpp"
#include "device/error.hpp"

namespace rondel {
namespace {

void raise_in_python(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const char* module = error.cause() == Cause::Usage ? "builtins" : "rondel._errors";
    const nb::object type = nb::module_::import_(module).attr(class_of(error.cause()));
    // Unlike a cast, this function replaces bytes that are not UTF-8.
    const nb::object raised = type(nb::steal(PyUnicode_FromFormat("%s", error.what())));
    if (const auto& peer = error.missing()) {
      raised.attr("missing_rank") = peer->rank;
      raised.attr("exit_status") = peer->exit_status;
    }
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

}  // namespace
}  // namespace rondel

NB_MODULE(_core, module) {
  // A job that is aborted, or a forked child, ends with objects alive on purpose.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator(rondel::raise_in_python);
  module.def("skip_frames_in", &rondel::skip_frames_in);
  module.def("set_call_site", &rondel::set_call_site, nanobind::arg().none());
  module.def("call_site", [] {
    const auto site = rondel::call_site();
    return site ? std::optional(*site) : std::nullopt;
  });
  module.def("read_dlpack", &rondel::dlpack::read_capsule);
  rondel::bind_gpu(module);
  rondel::bind_network(module);
  rondel::bind_tcp(module);
  rondel::bind_engine(module);
  rondel::bind_shortcut(module);
  rondel::bind_profiler(module);
  rondel::bind_watchdog(module);
  rondel::bind_exits(module);
  rondel::bind_memory(module);
  rondel::bind_windows(module);
  rondel::bind_summation(module);
  rondel::bind_thin(module);
  rondel::bind_inspection(module);
}
