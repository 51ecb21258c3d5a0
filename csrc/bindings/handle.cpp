#include "bindings/handle.hpp"

namespace rondel {
namespace {

using Abandoned = std::vector<std::pair<std::shared_ptr<Operation>, nb::object>>;

Abandoned& abandoned() {
  static Abandoned* const list = new Abandoned;  // never destroyed: Python may be gone by then
  return *list;
}

void release_finished() {
  // Dropping an object can run any Python code, so the list must be whole by then.
  Abandoned old = std::exchange(abandoned(), {});
  for (auto& entry : old) {
    if (!entry.first->is_done()) abandoned().push_back(std::move(entry));
  }
}

}  // namespace

Handle::Handle(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation,
               nb::object owners)
    : engine_(std::move(engine)), operation_(std::move(operation)), owners_(std::move(owners)) {
  if (!abandoned().empty()) release_finished();
}

Handle::~Handle() {
  if (operation_ && !operation_->is_done())
    abandoned().emplace_back(operation_, std::move(owners_));
}

void Handle::wait() const {
  constexpr auto kBetweenSignalChecks = std::chrono::milliseconds(50);
  operation_->awaited.store(true, std::memory_order_relaxed);
  while (!operation_->is_done()) {
    {
      const nb::gil_scoped_release released;
      if (engine_->wait(*operation_, kBetweenSignalChecks)) break;
    }
    if (PyErr_CheckSignals() != 0) {
      operation_->awaited.store(false, std::memory_order_relaxed);
      throw nb::python_error();
    }
  }
  if (operation_->error) throw *operation_->error;
}

}  // namespace rondel
