#include "bindings/native_function.hpp"

#include <structmember.h>

namespace rondel {
namespace {

// These are made once for each of a few functions, and live as long as the process.
struct Function {
  PyObject base;
  vectorcallfunc call;
  PyObject *attributes, *weak_references, *general;
  std::function<nb::object(Arguments)>* usual;
};

PyObject* call(PyObject* object, PyObject* const* values, std::size_t count, PyObject* keywords) {
  const Function& self = *reinterpret_cast<Function*>(object);
  try {
    nb::object result = (*self.usual)({{values, std::size_t(PyVectorcall_NARGS(count))}, keywords});
    if (!result.is_none()) return result.release().ptr();
  } catch (const std::exception&) {  // not all: a thread that Python ends must go on unwinding
    // Calling a bound function that throws it lets nanobind's translators raise it.
    const auto thrown = std::current_exception();
    return PyObject_CallNoArgs(
        nb::cpp_function([thrown] { std::rethrow_exception(thrown); }).ptr());
  }
  return PyObject_Vectorcall(self.general, values, count, keywords);
}

PyTypeObject* function_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Function, call), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Function, weak_references), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Function, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMethodDef methods[] = {
      {"__reduce__",
       [](PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__qualname__"); },
       METH_NOARGS, nullptr},
      {}};
  // With this, help() and editors take it for a function.
  const descrgetfunc bind = [](PyObject* self, PyObject* instance, PyObject*) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
  };
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec{
      "rondel._core.Function", sizeof(Function), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  static PyObject* const type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

nb::object native_function(std::function<nb::object(Arguments)> usual, nb::object general) {
  nb::object object = nb::steal(PyType_GenericAlloc(function_type(), 0));
  if (!object) throw nb::python_error();
  Function& self = *reinterpret_cast<Function*>(object.ptr());
  self.call = call;
  self.general = general.release().ptr();
  self.usual = new std::function(std::move(usual));
  return object;
}

}  // namespace rondel
