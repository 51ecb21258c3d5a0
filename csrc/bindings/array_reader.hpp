// Finds the memory of one library's plain arrays, with as few calls of Python as that takes.
#pragma once

#include <bit>
#include <span>

#include "bindings/dlpack.hpp"
#include "bindings/group.hpp"

namespace rondel {

struct ArrayView {
  std::byte* data;
  std::span<const std::int64_t> shape;  // It lasts until Python code runs.
  std::uintptr_t dtype;                 // Equal numbers mean equal dtypes.
  bool is_on_gpu;
};

class ArrayReader {
 public:
  // torch's tensors are read through DLPack's table `exchange`, and NumPy's arrays as buffers.
  ArrayReader(nb::list types, nb::handle exchange, nb::object empty_like, nb::object empty,
              nb::object stream_of)
      : empty_like(std::move(empty_like)),
        empty(std::move(empty)),
        stream_of(std::move(stream_of)),
        types_(std::move(types)),
        dlpack_(exchange) {
    const nb::handle type = types_[0];
    is_neg_ = nb::getattr(type, "is_neg", nb::handle());
    if (is_neg_) requires_grad_ = type.attr("requires_grad");
  }

  // Only the exact types are known, since a subclass may mean something else by its memory.
  bool knows(nb::handle array) const {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(types_.ptr()); ++i) {
      if (array.type().is(PyList_GET_ITEM(types_.ptr(), i))) return true;
    }
    return false;
  }

  // Returns false unless the array is dense, and needs no derivative.
  bool read(nb::handle array, bool writes, ArrayView& view) const {
    return is_neg_ ? read_tensor(array, view) : read_buffer(array, writes, view);
  }

  // Returns null for an array with no memory of its own, as under a transform of `torch.func`.
  std::byte* address_of(nb::handle fresh) const {
    ArrayView view;
    return read(fresh, true, view) ? view.data : nullptr;
  }

  // These take `(array)`, `(array, shape)` and `(array)`.
  const nb::object empty_like, empty, stream_of;

 private:
  static bool is_false(PyObject* answer) {
    if (!answer) throw nb::python_error();
    return nb::steal(answer).is(Py_False);
  }

  bool read_tensor(nb::handle tensor, ArrayView& view) const {
    PyObject *const self = tensor.ptr(), *const getter = requires_grad_.ptr();
    dlpack::Tensor found;
    if (!is_false(Py_TYPE(getter)->tp_descr_get(getter, self, nullptr)) ||
        !is_false(PyObject_Vectorcall(is_neg_.ptr(), &self, 1, nullptr)) ||
        !dlpack_.read(tensor, found) || !(found.is_on_cpu() || found.is_on_gpu()) ||
        !found.is_contiguous() || !found.data)
      return false;
    view = {found.start(),
            {found.shape, std::size_t(found.rank)},
            std::bit_cast<std::uint32_t>(found.dtype),
            found.is_on_gpu()};
    // DLPack describes torch's types of fewer bits as bytes.
    if (found.dtype.bits == 8)
      view.dtype = reinterpret_cast<std::uintptr_t>(tensor.attr(dtype_).ptr());
    return true;
  }

  bool read_buffer(nb::handle array, bool writes, ArrayView& view) const {
    Py_buffer buffer;
    const int flags = PyBUF_C_CONTIGUOUS | (writes ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(array.ptr(), &buffer, flags) != 0) return PyErr_Clear(), false;
    // The array keeps the shape, and its dtype.
    view = {static_cast<std::byte*>(buffer.buf),
            {buffer.shape, std::size_t(buffer.ndim)},
            reinterpret_cast<std::uintptr_t>(array.attr(dtype_).ptr()),
            false};
    const std::size_t size = buffer.itemsize;
    PyBuffer_Release(&buffer);
    return size > 0 && reinterpret_cast<std::uintptr_t>(view.data) % size == 0;
  }

  const nb::list types_;
  const dlpack::Reader dlpack_;
  nb::object is_neg_, requires_grad_;  // torch's, as descriptors of its class
  const nb::object dtype_ = interned("dtype");
};

}  // namespace rondel
