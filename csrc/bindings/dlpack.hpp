// Looks at a tensor through DLPack: by its table of C functions, version 1, or in a capsule.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "bindings/bindings.hpp"

namespace rondel::dlpack {

struct DataType {
  std::uint8_t code, bits;
  std::uint16_t lanes;
  bool operator==(const DataType&) const = default;
};

struct Tensor {
  std::byte* data;
  std::int32_t device_type, device_id, rank;
  DataType dtype;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;

  std::byte* start() const { return data + byte_offset; }
  bool is_on_cpu() const { return device_type == 1; }
  bool is_on_gpu() const { return device_type == 2; }
  bool is_contiguous() const {
    std::int64_t expected = 1;
    for (int axis = rank - 1; axis >= 0 && strides; expected *= shape[axis--]) {
      if (shape[axis] != 1 && strides[axis] != expected) return false;
    }
    return true;
  }
};

// Returns the tensor's address, and the ordinal of its GPU if it has one. The capsule stays unused,
// so it keeps the memory alive for as long as it lives.
inline std::pair<Address, std::optional<int>> read_capsule(nb::handle capsule) {
  const auto* tensor = static_cast<const Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (!tensor) throw nb::python_error();
  if (!tensor->is_on_cpu() && !tensor->is_on_gpu())
    throw nb::value_error("Rondel reaches arrays only on the CPU and on CUDA GPUs");
  const bool is_empty = std::count(tensor->shape, tensor->shape + tensor->rank, 0) > 0;
  if (!is_empty && !tensor->is_contiguous())
    throw nb::value_error("Rondel needs this array in the default, row-major layout");
  return {reinterpret_cast<Address>(tensor->start()),
          tensor->is_on_gpu() ? std::optional(tensor->device_id) : std::nullopt};
}

class Reader {
 public:
  // Of a class's `__dlpack_c_exchange_api__`. With anything else, it reads no tensor.
  explicit Reader(nb::handle capsule) {
    constexpr char kName[] = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (table->major == 1 && table->view) table_ = table;
  }

  // The view lasts until Python code runs.
  bool read(nb::handle tensor, Tensor& view) const {
    if (table_ && table_->view(tensor.ptr(), &view) == 0) return true;
    PyErr_Clear();
    return false;
  }

 private:
  using View = int (*)(void* object, Tensor* view);
  struct Table {
    std::uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    View view;
  };
  const Table* table_ = nullptr;
};

}  // namespace rondel::dlpack
