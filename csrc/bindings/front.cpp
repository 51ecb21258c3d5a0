// A front reads the arguments of a public function, and hands the usual calls to a `Shortcut`.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <map>

#include "bindings/native_function.hpp"
#include "bindings/shortcut.hpp"

namespace rondel {
namespace {

class Front {
 public:
  // `parameters` has the function's names and defaults, of which the first are `positional`. It
  // looks for the world in `worlds["active"]`.
  Front(std::shared_ptr<Shortcut> shortcut, nb::dict parameters, std::size_t positional,
        nb::dict worlds, nb::object process_set_type)
      : shortcut_(std::move(shortcut)),
        positional_(positional),
        worlds_(std::move(worlds)),
        process_set_type_(std::move(process_set_type)) {
    static const std::map<std::string, Role> kRoles{
        {"tensor", kArray},        {"op", kOption},
        {"root_rank", kOption},    {"algorithm", kAlgorithm},
        {"name", kName},           {"out", kOut},
        {"prescale_factor", kPre}, {"postscale_factor", kPost},
        {"process_set", kSet}};
    defaults_.fill(Py_None);
    for (const auto& [name, usual] : parameters) {
      const auto found = kRoles.find(text_of(name));
      const Role role = found == kRoles.end() ? kOther : found->second;
      parameters_.push_back({interned(text_of(name).c_str()), nb::borrow(usual), role});
      defaults_[role] = usual.ptr();
      has_algorithm_ |= role == kAlgorithm;
    }
  }

  nb::object operator()(Arguments arguments) const {
    std::array<PyObject*, kRoleCount> given = defaults_;
    if (!bind(arguments, given)) return nb::none();
    const nb::object world = nb::borrow(PyDict_GetItem(worlds_.ptr(), active_.ptr()));
    if (!world || world.is_none()) return nb::none();
    const nb::object group =
        given[kSet] == defaults_[kSet] ? world.attr(group_) : group_in(world, given[kSet]);
    if (group.is_none()) return group;

    Request request{group,        given[kArray], given[kOption], given[kAlgorithm],
                    given[kName], given[kOut]};
    request.is_root_in_job = true;
    if (!request.name.is_none() && !PyUnicode_CheckExact(request.name.ptr())) return nb::none();
    if (given[kPre] != defaults_[kPre] && !read_factor(given[kPre], request.prescale))
      return nb::none();
    if (given[kPost] != defaults_[kPost] && !read_factor(given[kPost], request.postscale))
      return nb::none();
    nb::object setting;
    if (has_algorithm_ && request.algorithm.is_none())
      request.algorithm = setting = world.attr(settings_).attr(algorithm_);
    return (*shortcut_)(request);
  }

 private:
  // A parameter of any other role must keep its default.
  enum Role { kArray, kOption, kAlgorithm, kName, kOut, kPre, kPost, kSet, kOther, kRoleCount };

  struct Parameter {
    nb::object name, usual;
    Role role;
  };

  bool bind(Arguments arguments, std::array<PyObject*, kRoleCount>& given) const {
    const auto& [positional, keywords] = arguments;
    if (positional.empty() || positional.size() > positional_) return false;
    const std::size_t total = positional.size() + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    for (std::size_t index = 0; index < total; ++index) {
      auto parameter = parameters_.begin() + std::min(index, positional.size());
      if (index >= positional.size()) {
        PyObject* const name = PyTuple_GET_ITEM(keywords, index - positional.size());
        while (parameter != parameters_.end() && !parameter->name.is(name)) ++parameter;
        if (parameter == parameters_.end()) return false;
      }
      PyObject* const value = positional.data()[index];
      if (parameter->role == kOther && !parameter->usual.is(value)) return false;
      given[parameter->role] = value;
    }
    return true;
  }

  static bool read_factor(PyObject* value, double& factor) {
    if (!PyFloat_CheckExact(value) && !PyLong_CheckExact(value)) return false;
    factor = PyFloat_AsDouble(value);
    if (factor == -1 && PyErr_Occurred()) return PyErr_Clear(), false;
    return std::isfinite(factor);
  }

  // Returns None unless this rank is in the set, and the set in this world: see process_sets.py.
  nb::object group_in(nb::handle world, nb::handle set) const {
    if (!set.type().is(process_set_type_)) return nb::none();
    const nb::object registration = set.attr(registration_);
    if (!PyTuple_CheckExact(registration.ptr())) return nb::none();
    const nb::handle number = PyTuple_GET_ITEM(registration.ptr(), 0),
                     membership = PyTuple_GET_ITEM(registration.ptr(), 1);
    const nb::object sets = world.attr(groups_).attr(sets_);
    if (!membership.is(PyDict_GetItem(sets.ptr(), number.ptr()))) return nb::none();
    return membership.attr(group_);
  }

  const std::shared_ptr<Shortcut> shortcut_;
  std::vector<Parameter> parameters_;
  std::array<PyObject*, kRoleCount> defaults_;
  const std::size_t positional_;
  bool has_algorithm_ = false;
  const nb::dict worlds_;
  const nb::object process_set_type_;
  const nb::object active_ = interned("active"), group_ = interned("group"),
                   settings_ = interned("settings"), algorithm_ = interned("algorithm"),
                   registration_ = interned("_registration"), groups_ = interned("groups"),
                   sets_ = interned("sets");
};

// Returns the result of an unnamed call that finished as it began, and otherwise None.
nb::object take_result(nb::handle results, Arguments arguments) {
  if (arguments.keywords || arguments.positional.size() != 1) return nb::none();
  PyObject* const number = arguments.positional[0];
  if (!PyLong_CheckExact(number)) return nb::none();
  const nb::object result = nb::borrow(PyDict_GetItem(results.ptr(), number));
  if (!result || PyTuple_CheckExact(result.ptr())) return nb::none();
  PyDict_DelItem(results.ptr(), number);
  return result;
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<ArrayReader>(module, "ArrayReader")
      .def(nb::init<nb::list, nb::handle, nb::object, nb::object, nb::object>(), "types"_a,
           "exchange"_a.none(), "empty_like"_a, "empty"_a, "stream_of"_a);

  nb::class_<Shortcut>(module, "Shortcut")
      .def(nb::init<nb::object, bool, bool, std::vector<ArrayReader>, nb::object, nb::handle,
                    nb::object>(),
           "kind"_a, "in_place"_a, "waits"_a, "readers"_a, "plan"_a, "calls"_a, "refuse_rows"_a)
      .def(
          "run_flat",
          [](Shortcut& self, nb::handle_t<GroupRef> group, nb::handle tensor, nb::handle option,
             nb::handle algorithm, double limit, nb::handle lane) {
            Request request{group, tensor, option, algorithm};
            request.lane = lane;
            request.limit = limit;
            request.flattens = true;
            return !self(request).is_none();
          },
          "group"_a, "tensor"_a, "option"_a.none(), "algorithm"_a.none(), "limit"_a, "lane"_a)
      .def("before", [](const Shortcut& self, nb::object general, nb::dict parameters,
                        std::size_t positional, nb::dict worlds, nb::object process_set_type) {
        return native_function(Front(std::make_shared<Shortcut>(self), parameters, positional,
                                     worlds, process_set_type),
                               general);
      });

  module.def("before_synchronize", [](nb::object general, nb::dict results) {
    return native_function([results](Arguments given) { return take_result(results, given); },
                           general);
  });
}

}  // namespace rondel
