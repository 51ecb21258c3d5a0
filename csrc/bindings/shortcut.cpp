#include "bindings/shortcut.hpp"

#include <nanobind/stl/vector.h>

namespace rondel {
namespace {

const GroupRef& group_of(const Request& request) { return *nb::inst_ptr<GroupRef>(request.group); }

bool keeps_shape(const Call& call) {
  return call.spec.kind == Kind::Allreduce || call.spec.kind == Kind::Broadcast;
}

nb::object with_rows(const ArrayReader& reader, nb::handle like, const Call& call,
                     std::uint64_t rows) {
  if (rows == call.shape[0]) return reader.empty_like(like);
  nb::list shape;
  for (const std::uint64_t length : call.shape) shape.append(shape.size() == 0 ? rows : length);
  return reader.empty(like, shape);
}

}  // namespace

Shortcut::Shortcut(nb::object kind, bool in_place, bool waits, std::vector<ArrayReader> readers,
                   nb::object plan, nb::handle calls, nb::object refuse_rows)
    : kind_(std::move(kind)),
      in_place_(in_place),
      waits_(waits),
      readers_(std::move(readers)),
      plan_(std::move(plan)),
      refuse_rows_(std::move(refuse_rows)),
      names_(calls.attr("names")),
      results_(calls.attr("results")),
      numbers_(calls.attr("numbers")),
      adopt_(calls.attr("adopt")) {}

nb::object Shortcut::operator()(const Request& request) {
  const auto reader = std::ranges::find_if(
      readers_, [&](const ArrayReader& each) { return each.knows(request.array); });
  ArrayView view;
  if (reader == readers_.end() || !reader->read(request.array, in_place_, view)) return nb::none();
  const bool is_bare = !view.is_on_gpu && !is_profiled();
  if (!waits_ && !is_bare) return nb::none();

  // Another thread, or a finalizer, may come here before this call is over.
  std::shared_ptr<Operation> operation = spare_ ? std::move(spare_) : std::make_shared<Operation>();
  if (!describe(request, view, operation->call)) return nb::none();
  nb::object result = place_result(request, *reader, view, *operation);
  if (result.is_none()) return result;
  const bool may_be_taken = !request.name.is_none() && PyDict_GET_SIZE(names_.ptr()) > 0;
  if (may_be_taken && PyDict_Contains(names_.ptr(), key_of(request).ptr())) return nb::none();

  count_this_thread();
  const GroupRef& ref = group_of(request);
  if (is_bare && keeps_shape(operation->call) &&
      ref.engine->try_at_once(*ref.group, *operation, waits_)) {
    spare_ = std::move(operation);
    return waits_ ? result : finished(request, std::move(result));
  }
  return run(request, *reader, view.is_on_gpu, std::move(operation), std::move(result));
}

// Looks the options up by identity, which is safe only for immutable ones. On a miss it asks Python
// for the spec, remembers the answer, and leaves this call to the general way.
const CollectiveSpec* Shortcut::spec_for(const Request& request, std::uintptr_t dtype,
                                         bool is_scaled) {
  constexpr std::size_t kMostKnown = 32;
  const nb::handle option = request.option, algorithm = request.algorithm;
  for (const Known& known : known_) {
    if (known.dtype == dtype && known.is_scaled == is_scaled && option.is(known.option) &&
        algorithm.is(known.algorithm))
      return known.spec ? &*known.spec : nullptr;
  }
  if (!(option.is_none() || PyLong_Check(option.ptr()))) return nullptr;
  const nb::object kept_dtype = request.array.attr("dtype");
  const nb::object planned = plan_(request.array, option, algorithm, is_scaled);
  const auto spec =
      planned.is_none() ? std::nullopt : std::optional(nb::cast<CollectiveSpec>(planned));
  if (known_.size() == kMostKnown) known_.clear();
  known_.push_back({dtype, is_scaled, nb::borrow(option), nb::borrow(algorithm), kept_dtype, spec});
  return nullptr;
}

bool Shortcut::describe(const Request& request, const ArrayView& view, Call& call) {
  const bool is_scaled = request.prescale != 1 || request.postscale != 1;
  const CollectiveSpec* const spec = spec_for(request, view.dtype, is_scaled);
  if (!spec) return false;
  const Group& group = *group_of(request).group;
  const std::vector<int>& ranks = group.ranks();
  if (std::size_t(spec->root) >= ranks.size()) return false;
  if (group.id() != 0) {
    const bool is_moved = request.is_root_in_job && ranks[spec->root] != spec->root;
    if (spec->reduction == Reduction::Adasum || (spec->spreads() && is_moved)) return false;
  }
  call.spec = is_scaled ? spec->scaled(request.prescale, request.postscale) : *spec;
  if (!keeps_shape(call) && view.shape.empty()) return false;
  if (spec->kind == Kind::Alltoall && view.shape[0] % ranks.size() != 0) return false;
  call.shape.assign(view.shape.begin(), view.shape.end());
  if (request.flattens) call.shape.assign(1, call.bytes() / spec->item_bytes);
  if (request.name.is_none()) {
    call.name.reset();
  } else {
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(request.name.ptr(), &size);
    if (!text) throw nb::python_error();
    (call.name ? *call.name : call.name.emplace()).assign(text, size);
    call.number = 0;
  }
  return call.bytes() > 0;
}

// Returns None if `out` needs the general way, as for a copy or an error.
nb::object Shortcut::place_result(const Request& request, const ArrayReader& reader,
                                  const ArrayView& view, Operation& operation) const {
  const Call& call = operation.call;
  operation.input = operation.output = Buffer(view.data, call.bytes());
  if (in_place_) return nb::borrow(request.array);
  const GroupRef& ref = group_of(request);
  const std::uint64_t bytes = ref.output_bytes(call), ranks = ref.group->topology().size();
  if (bytes == 0) return nb::none();
  if (call.spec.kind == Kind::Alltoall) operation.splits.assign(ranks, call.shape[0] / ranks);
  if (request.out.is_none()) {
    nb::object result = keeps_shape(call)
                            ? reader.empty_like(request.array)
                            : with_rows(reader, request.array, call, bytes / call.row_bytes());
    std::byte* const data = reader.address_of(result);
    if (!data) return nb::none();
    operation.output = Buffer(data, bytes);
    if (!view.is_on_gpu) prefer_huge_pages(data, bytes);
    return result;
  }
  ArrayView out;
  if (view.is_on_gpu || !reader.knows(request.out) || !reader.read(request.out, true, out) ||
      out.is_on_gpu || out.dtype != view.dtype || out.shape.size() != call.shape.size())
    return nb::none();
  for (std::size_t axis = 0; axis < call.shape.size(); ++axis) {
    const std::uint64_t length = axis == 0 ? bytes / call.row_bytes() : call.shape[axis];
    if (std::uint64_t(out.shape[axis]) != length) return nb::none();
  }
  if (out.data < view.data + call.bytes() && view.data < out.data + bytes) return nb::none();
  operation.output = Buffer(out.data, bytes);
  return nb::borrow(request.out);
}

// A name is taken for as long as `names` has its key, which is also its ticket.
nb::object Shortcut::key_of(const Request& request) const {
  return nb::make_tuple(request.group, kind_, request.name);
}

nb::object Shortcut::finished(const Request& request, nb::object result) const {
  const nb::object number = nb::steal(PyIter_Next(numbers_.ptr()));
  if (!request.name.is_none()) {
    const nb::object key = key_of(request);
    names_[key] = key;
    result = nb::make_tuple(result, key);
  }
  if (!number || PyDict_SetItem(results_.ptr(), number.ptr(), result.ptr()) != 0)
    throw nb::python_error();
  return number;
}

// The group may be standing still for this operation, so no finalizer must run, and nothing must be
// left to throw before it is submitted.
Handle Shortcut::submit_on_host(const Request& request, std::shared_ptr<Operation> operation,
                                nb::handle result, nb::object& key) const {
  const GroupRef& ref = group_of(request);
  const bool collects = PyGC_Disable();
  nb::object owners;
  try {
    owners = nb::make_tuple(request.array, result);
    operation->call.site = call_site();
    if (!request.name.is_none()) key = key_of(request), names_[key] = key;
  } catch (const std::exception& error) {
    ref.engine->give_up(Error(error.what()));
  }
  Subject subject = ref.subject_of(*operation);
  if (!request.name.is_none()) subject.name = nb::borrow(request.name);
  ref.engine->submit(ref.group, operation, waits_);
  if (collects) PyGC_Enable();
  return Handle(ref.engine, std::move(operation), std::move(owners), std::move(subject));
}

nb::object Shortcut::run(const Request& request, const ArrayReader& reader, bool is_on_gpu,
                         std::shared_ptr<Operation> operation, nb::object result) const {
  nb::object key = nb::none();
  if (!waits_) {
    Handle handle = submit_on_host(request, std::move(operation), result, key);
    return adopt_(nb::cast(std::move(handle)), result, key);
  }
  const auto release_name = [&] {
    if (!key.is_none() && key.is(PyDict_GetItem(names_.ptr(), key.ptr())))
      PyDict_DelItem(names_.ptr(), key.ptr());
  };
  std::optional<Handle> handle;
  try {
    if (is_on_gpu || is_profiled()) {
      const nb::object stream = is_on_gpu ? reader.stream_of(request.array) : nb::none();
      Name name;
      if (!request.name.is_none()) {
        name = nb::borrow<nb::str>(request.name);
        key = key_of(request), names_[key] = key;
      }
      handle.emplace(group_of(request).submit(
          operation, name, nb::make_tuple(request.array, result), true,
          is_on_gpu ? nb::cast<const Stream*>(stream) : nullptr, request.limit));
    } else {
      handle.emplace(submit_on_host(request, operation, result, key));
      handle->wait(nullptr, request.limit);
    }
  } catch (const Error& error) {
    release_name();
    if (is_on_gpu && error.cause() == Cause::Stall && !request.lane.is_none()) {
      const GroupRef& ref = group_of(request);
      Handle late(ref.engine, operation, nb::borrow(request.array), ref.subject_of(*operation));
      request.lane.attr("adopt")(nb::cast(std::move(late)), request.array);
    }
    throw;
  } catch (const std::exception&) {
    release_name();
    throw;
  }
  release_name();
  const std::uint64_t rows = std::reduce(operation->rows.begin(), operation->rows.end());
  if (!operation->spill) return result;
  if (!request.out.is_none())
    refuse_rows_(request.out, operation->rows, group_of(request).group->ranks());
  result = with_rows(reader, request.array, operation->call, rows);
  if (rows > 0) handle->copy_result(reader.address_of(result));
  return result;
}

}  // namespace rondel
