// Shows calls and waits as events in a framework's profiler. All of it needs the GIL.
//
// The events of a thread nest, as profilers demand. So the event of an asynchronous call covers
// only its start. No Python code runs here, so no signal handler can raise between a call's steps.
#pragma once

#include <string_view>

#include "bindings/bindings.hpp"

namespace rondel {

// What the events say of a call. It is kept apart, since only the engine may read a call in flight.
struct Subject {
  std::string_view kind;  // empty for a call that has no events
  std::uint64_t bytes = 0;
  nb::object name;  // null, a string, or a `Label` of _collectives/labels.py
};

// The class of the profiler's events, while it records. Python may be gone when the process ends,
// so this handle has no destructor.
inline nb::handle profiler_record;

inline bool is_profiled() { return profiler_record.is_valid(); }

// An event lasts as long as this object. If the profiler fails, there is only no event.
class ProfilerEvent {
 public:
  enum Of { kCall, kWait };

  ProfilerEvent(Of of, const Subject& subject) {
    if (is_profiled() && !subject.kind.empty()) begin(of, subject);
  }
  ProfilerEvent(const ProfilerEvent&) = delete;
  // Python may end a daemon thread by unwinding its stack, without the GIL.
  ~ProfilerEvent() {
    if (record_ && PyGILState_Check() && Py_IsInitialized()) end();
  }

 private:
  void begin(Of of, const Subject& subject);
  void end();

  PyObject* record_ = nullptr;
};

}  // namespace rondel
