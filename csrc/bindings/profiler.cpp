#include "bindings/profiler.hpp"

#include <string>
#include <utility>

namespace rondel {
namespace {

// torch writes an event's name into its JSON as it is, or as "unknown" if it is not ASCII.
std::string safe_in_json(nb::handle name) {
  std::string text = nb::borrow<nb::str>(name).c_str();
  for (char& letter : text) {
    if (letter == '"') letter = '\'';
    if (letter == '\\') letter = '/';
    if (letter < ' ' || letter > '~') letter = '?';
  }
  return text;
}

// Returns the end of an event's name, and adds the same facts to `fields`. An optimizer's call is
// named by its label, since its text may change with each step, and tables add up by name.
std::string purpose_of(nb::handle name, nb::dict& fields) {
  if (!name) return "";
  const nb::object label = nb::getattr(name, "_label_fields", nb::none());
  const auto number = [&](int index) { return nb::cast<std::int64_t>(label[index]); };
  if (label.is_none() || number(1) < 0) return ", " + safe_in_json(name);
  const std::int64_t optimizer = number(1), bucket = number(2), part = number(3);
  fields["role"] = label[0];
  fields["optimizer"] = optimizer;
  fields["part"] = part;
  if (bucket >= 0) fields["bucket"] = bucket;
  return ", " + (bucket >= 0 ? "bucket " + std::to_string(bucket) : safe_in_json(label[0])) +
         " of optimizer " + std::to_string(optimizer) +
         (part > 0 ? ", part " + std::to_string(part) : "");
}

}  // namespace

void ProfilerEvent::begin(Of of, const Subject& subject) {
  const nb::object make = nb::borrow(profiler_record);  // a finalizer may stop the profiler
  try {
    nb::dict fields;
    fields["bytes"] = subject.bytes;
    const std::string name = (of == kWait ? "rondel::wait " : "rondel::") +
                             std::string(subject.kind) + " " + std::to_string(subject.bytes) +
                             " B" + purpose_of(subject.name, fields);
    nb::object record = make(nb::str(name.c_str()), nb::make_tuple(), fields);
    record.attr("__enter__")();
    record_ = record.release().ptr();
  } catch (const std::exception&) {
  }
}

void ProfilerEvent::end() {
  const nb::error_scope earlier_error;
  try {
    nb::steal(record_).attr("__exit__")(nb::none(), nb::none(), nb::none());
  } catch (const std::exception&) {
  }
}

void bind_profiler(nb::module_& module) {
  module.def(
      "set_profiler",
      [](nb::object record) {
        std::exchange(profiler_record, record.is_none() ? nb::handle() : record.release())
            .dec_ref();
      },
      nb::arg("record").none());
}

}  // namespace rondel
