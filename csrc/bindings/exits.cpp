// The two parts of a process's exit that Python code cannot reach. See _runtime/exit_status.py.
#include <cstdio>
#include <cstdlib>

#include "bindings/bindings.hpp"
#include "bindings/call_site.hpp"

namespace rondel {
namespace {

#if PY_VERSION_HEX < 0x030C0000
using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
FastCall plain_exit = nullptr;

PyObject* exit_with_an_instance(PyObject* module, PyObject* const* arguments, Py_ssize_t count) {
  plain_exit(module, arguments, count);
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  try {
    if (const auto site = call_site()) nb::setattr(error, "_rondel_line", nb::str(site->c_str()));
  } catch (const std::exception&) {  // the exit goes on without its line
  }
  PyErr_Restore(type, error, traceback);
  return nullptr;
}

// The function object itself is changed, since programs look it up before they import Rondel.
void make_exit_raise_an_instance() {
  PyObject* const function = PySys_GetObject("exit");
  if (plain_exit || !function || !PyCFunction_Check(function)) return;
  PyMethodDef*& definition = reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
  if (definition->ml_flags != METH_FASTCALL) return;
  static PyMethodDef own = *definition;
  using Any = void (*)();
  plain_exit = reinterpret_cast<FastCall>(reinterpret_cast<Any>(own.ml_meth));
  own.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(exit_with_an_instance));
  definition = &own;
}
#else
void make_exit_raise_an_instance() {}  // every exception is an instance from the start
#endif

// Python runs such functions last to first, so this one comes before mpi4py's.
void exit_after_python(int status) {
  static int final_status;
  final_status = status;
  Py_AtExit([] {
    std::fflush(nullptr);
    std::_Exit(final_status);
  });
}

}  // namespace

void bind_exits(nb::module_& module) {
  module.def("make_exit_raise_an_instance", &make_exit_raise_an_instance);
  module.def("exit_after_python", &exit_after_python);
}

}  // namespace rondel
