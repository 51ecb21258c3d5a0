// A Python callable that takes its arguments as the interpreter passes them, with no tuple or dict.
// Like a function it has attributes, and is pickled by its name.
#pragma once

#include <functional>
#include <span>

#include "bindings/bindings.hpp"

namespace rondel {

struct Arguments {
  std::span<PyObject* const> positional;
  PyObject* keywords;  // a tuple of the names of the values that follow those, or null
};

// Where `usual` returns None, `general` is called with the same arguments.
nb::object native_function(std::function<nb::object(Arguments)> usual, nb::object general);

}  // namespace rondel
