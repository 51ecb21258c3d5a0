// The usual collectives on a plain array, from Python's object to the engine in one native call.
// A small one takes less time than reading an array from Python would.
#pragma once

#include "bindings/array_reader.hpp"

namespace rondel {

// A call's arguments, of which those that a function lacks keep these values.
struct Request {
  nb::handle group;  // a GroupRef
  nb::handle array, option = Py_None, algorithm = Py_None, name = Py_None, out = Py_None;
  double prescale = 1, postscale = 1, limit = INFINITY;
  nb::handle lane = Py_None;  // It adopts a call on a GPU that outlasts the limit.
  bool flattens = false;
  bool is_root_in_job = false;  // The option of a broadcast may also be a rank of the group.
};

class Shortcut {
 public:
  // `plan(array, option, algorithm, is_scaled)` gives the spec for such calls, or None. `calls` is
  // the module _collectives/handles.py.
  Shortcut(nb::object kind, bool in_place, bool waits, std::vector<ArrayReader> readers,
           nb::object plan, nb::handle calls, nb::object refuse_rows);

  // Returns None, with nothing done, for a call that must take the general way.
  nb::object operator()(const Request& request);

 private:
  struct Known {
    std::uintptr_t dtype;
    bool is_scaled;
    nb::object option, algorithm;
    nb::object kept_dtype;  // so that no other dtype takes its address
    std::optional<CollectiveSpec> spec;
  };

  const CollectiveSpec* spec_for(const Request& request, std::uintptr_t dtype, bool is_scaled);
  bool describe(const Request& request, const ArrayView& view, Call& call);
  nb::object place_result(const Request& request, const ArrayReader& reader, const ArrayView& view,
                          Operation& operation) const;
  nb::object key_of(const Request& request) const;
  Handle submit_on_host(const Request& request, std::shared_ptr<Operation> operation,
                        nb::handle result, nb::object& key) const;
  nb::object finished(const Request& request, nb::object result) const;
  nb::object run(const Request& request, const ArrayReader& reader, bool is_on_gpu,
                 std::shared_ptr<Operation> operation, nb::object result) const;

  const nb::object kind_;
  const bool in_place_, waits_;
  const std::vector<ArrayReader> readers_;
  const nb::object plan_, refuse_rows_, names_, results_, numbers_, adopt_;
  std::vector<Known> known_;
  std::shared_ptr<Operation> spare_;  // the engine has never held it
};

}  // namespace rondel
