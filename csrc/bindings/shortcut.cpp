// The blocking, unnamed collectives on a plain tensor, from Python's object to the engine in one
// native call. A small one takes less time than reading a tensor from Python would.
#include "bindings/dlpack.hpp"
#include "bindings/group.hpp"
#include "bindings/native_function.hpp"

namespace rondel {
namespace {

class Shortcut {
 public:
  // `plan(tensor, option, algorithm)` gives the spec for such calls, or None. `stream_of(tensor)`
  // gives the current stream for a tensor on a GPU.
  Shortcut(bool in_place, nb::list types, nb::handle exchange, nb::object plan,
           nb::object empty_like, nb::object stream_of)
      : in_place_(in_place),
        types_(std::move(types)),
        reader_(exchange),
        plan_(std::move(plan)),
        empty_like_(std::move(empty_like)),
        stream_of_(std::move(stream_of)) {}

  // Returns None, with nothing done, for a call that must take the general way.
  nb::object operator()(const GroupRef& ref, nb::handle tensor, nb::handle option,
                        nb::handle algorithm, bool flattens = false, double limit = INFINITY) {
    dlpack::Tensor view;
    if (!is_plain(tensor, view)) return nb::none();
    const std::optional<CollectiveSpec> spec = spec_for(tensor, view.dtype, option, algorithm);
    const std::uint64_t ranks = ref.group->topology().size();
    if (!spec || std::uint64_t(spec->root) >= ranks) return nb::none();
    const bool keeps_shape = spec->kind == Kind::Allreduce || spec->kind == Kind::Broadcast;
    if (!keeps_shape && (view.rank == 0 || view.shape[0] == 0)) return nb::none();
    if (spec->kind == Kind::Alltoall && view.shape[0] % ranks != 0) return nb::none();

    // Another thread, or a finalizer, may come here before this call is over.
    std::shared_ptr<Operation> operation =
        spare_ ? std::move(spare_) : std::make_shared<Operation>();
    Call& call = operation->call;
    call.spec = *spec;
    call.shape.assign(view.shape, view.shape + view.rank);
    if (flattens) call.shape.assign(1, call.bytes() / spec->item_bytes);
    if (call.bytes() == 0 || !view.data) return nb::none();
    operation->input = operation->output = Buffer(view.start(), call.bytes());
    const bool on_gpu = view.is_on_gpu();
    nb::object result = nb::borrow(tensor);
    if (!in_place_) {
      const std::uint64_t bytes = ref.output_bytes(call);
      result =
          keeps_shape ? empty_like_(tensor) : with_rows(tensor, call, bytes / call.row_bytes());
      operation->output = Buffer(address_of(result), bytes);
      if (!on_gpu) prefer_huge_pages(address_of(result), bytes);
    }
    if (spec->kind == Kind::Alltoall) operation->splits.assign(ranks, call.shape[0] / ranks);

    count_this_thread();
    const nb::object stream = on_gpu ? stream_of_(tensor) : nb::none();
    const bool is_bare = stream.is_none() && !is_profiled();
    if (keeps_shape && is_bare && ref.engine->try_at_once(*ref.group, *operation)) {
      spare_ = std::move(operation);
      return result;
    }
    const Stream* on_stream = stream.is_none() ? nullptr : nb::cast<const Stream*>(stream);
    Handle handle =
        is_bare ? run_on_host(ref, operation, tensor, result, limit)
                : ref.submit(operation, {}, nb::make_tuple(tensor, result), true, on_stream, limit);
    if (operation->spill) {
      result = with_rows(tensor, call, std::reduce(operation->rows.begin(), operation->rows.end()));
      handle.copy_result(address_of(result));
    }
    return result;
  }

 private:
  struct Known {
    dlpack::DataType dtype;
    nb::object option, algorithm;
    std::optional<CollectiveSpec> spec;
  };

  // The group may be standing still for this operation, so no finalizer must run, and nothing must
  // be left to throw before it is submitted.
  static Handle run_on_host(const GroupRef& ref, std::shared_ptr<Operation> operation,
                            nb::handle tensor, nb::handle result, double limit) {
    const bool collects = PyGC_Disable();
    nb::object owners;
    try {
      owners = nb::make_tuple(tensor, result);
      operation->call.site = call_site();
    } catch (const std::exception& error) {
      ref.engine->give_up(Error(error.what()));
    }
    ref.engine->submit(ref.group, operation, true);
    if (collects) PyGC_Enable();
    Handle handle(ref.engine, std::move(operation), std::move(owners));
    handle.wait(nullptr, limit);
    return handle;
  }

  bool is_plain(nb::handle tensor, dlpack::Tensor& view) const {
    bool is_known = false;
    for (const nb::handle type : types_) is_known |= tensor.type().is(type);
    if (!is_known) return false;
    if (tensor.attr(requires_grad_).is(Py_True)) return false;
    if (tensor.attr(is_neg_)().is(Py_True)) return false;
    return reader_.read(tensor, view) && (view.is_on_cpu() || view.is_on_gpu()) &&
           view.is_contiguous();
  }

  // Looks the options up by identity, which is safe only for immutable ones. On a miss it asks
  // Python for the spec, remembers the answer, and leaves this call to the general way.
  std::optional<CollectiveSpec> spec_for(nb::handle tensor, dlpack::DataType dtype,
                                         nb::handle option, nb::handle algorithm) {
    constexpr std::size_t kMostKnown = 32;
    for (const Known& known : known_) {
      if (known.dtype == dtype && option.is(known.option) && algorithm.is(known.algorithm))
        return known.spec;
    }
    if (!(option.is_none() || PyLong_Check(option.ptr()))) return std::nullopt;
    const nb::object planned = plan_(tensor, option, algorithm);
    const auto spec =
        planned.is_none() ? std::nullopt : std::optional(nb::cast<CollectiveSpec>(planned));
    if (known_.size() == kMostKnown) known_.clear();
    known_.push_back({dtype, nb::borrow(option), nb::borrow(algorithm), spec});
    return std::nullopt;
  }

  nb::object with_rows(nb::handle like, const Call& call, std::uint64_t rows) const {
    if (rows == call.shape[0]) return empty_like_(like);
    nb::list shape;
    for (const std::uint64_t length : call.shape) shape.append(shape.size() == 0 ? rows : length);
    return like.attr(new_empty_)(*shape);
  }

  std::byte* address_of(nb::handle tensor) const {
    dlpack::Tensor view;
    if (!reader_.read(tensor, view)) throw nb::value_error("a new tensor has no memory");
    return view.start();
  }

  const bool in_place_;
  const nb::list types_;
  const dlpack::Reader reader_;
  const nb::object plan_, empty_like_, stream_of_;
  const nb::object is_neg_ = interned("is_neg"), requires_grad_ = interned("requires_grad"),
                   new_empty_ = interned("new_empty");
  std::vector<Known> known_;
  std::shared_ptr<Operation> spare_;  // the engine has never held it
};

// Takes the calls that pass only a tensor, an option and an algorithm, while there is a world.
struct Front {
  nb::object operator()(Arguments arguments) const {
    const auto& [positional, keywords] = arguments;
    if (positional.empty() || positional.size() > 1u + option_is_second) return nb::none();
    nb::handle option = positional.size() == 2 ? positional[1] : Py_None, algorithm = Py_None;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); ++i) {
      const nb::handle name = PyTuple_GET_ITEM(keywords, i),
                       value = positional.data()[positional.size() + i];
      if (name.is(option_name) && positional.size() == 1) {
        option = value;
      } else if (name.is(algorithm_name)) {
        algorithm = value;
      } else {
        return nb::none();
      }
    }
    const nb::object world = nb::borrow(PyDict_GetItem(worlds.ptr(), active.ptr()));
    if (!world || world.is_none()) return nb::none();
    const nb::object ref = world.attr(group);
    const nb::object how = algorithm.is_none() ? nb::object(world.attr(settings).attr(setting))
                                               : nb::borrow(algorithm);
    return (*shortcut)(*nb::inst_ptr<GroupRef>(ref), positional[0], option, how);
  }

  std::shared_ptr<Shortcut> shortcut;
  nb::dict worlds;
  nb::object option_name, algorithm_name;
  bool option_is_second;
  nb::object active = interned("active"), group = interned("group"),
             settings = interned("settings"), setting = interned("algorithm");
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<bool, nb::list, nb::handle, nb::object, nb::object, nb::object>(), "in_place"_a,
           "types"_a, "exchange"_a.none(), "plan"_a, "empty_like"_a, "stream_of"_a)
      .def(
          "run_flat",
          [](Shortcut& self, const GroupRef& group, nb::handle tensor, nb::handle option,
             nb::handle algorithm, double limit) {
            return !self(group, tensor, option, algorithm, true, limit).is_none();
          },
          "group"_a, "tensor"_a, "option"_a.none(), "algorithm"_a.none(), "limit"_a)
      .def(
          "before",
          [](const Shortcut& self, nb::object general, nb::dict worlds, nb::object option,
             nb::object algorithm, bool option_is_second) {
            return native_function(Front{std::make_shared<Shortcut>(self), worlds, option,
                                         algorithm, option_is_second},
                                   general);
          },
          "general"_a, "worlds"_a, "option"_a.none(), "algorithm"_a.none(), "option_is_second"_a);
}

}  // namespace rondel
