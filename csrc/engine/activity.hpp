// Work that never blocks. Whoever drives the engine advances it again and again until it is done.
#pragma once

#include <algorithm>
#include <coroutine>
#include <exception>
#include <utility>

namespace rondel {

enum class Progress { None, Some, Done };

class Activity {
 public:
  // Does a bounded amount of work. `None` means that only another rank can move it on.
  virtual Progress advance() = 0;

 protected:
  ~Activity() = default;
};

// Waits for a condition that has to be polled.
template <class Condition>
class Until final : public Activity {
 public:
  explicit Until(Condition condition) : condition_(condition) {}
  Progress advance() override { return condition_() ? Progress::Done : Progress::None; }

 private:
  Condition condition_;
};

// An activity written as a coroutine, which may `co_await` other activities.
class [[nodiscard]] Routine final : public Activity {
 public:
  struct promise_type {
    Routine get_return_object() { return Routine(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
    template <class Awaited>
    std::suspend_always await_transform(Awaited&& activity) {
      awaited = &activity;
      return {};
    }

    Activity* awaited = nullptr;
    std::exception_ptr error;
  };

  Routine(Routine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  ~Routine() {
    if (handle_) handle_.destroy();
  }

  Progress advance() override {
    promise_type& promise = handle_.promise();
    for (Progress progress = Progress::None; !handle_.done(); progress = Progress::Some) {
      if (promise.awaited) {
        const Progress inner = promise.awaited->advance();
        if (inner != Progress::Done) return std::max(progress, inner);
        promise.awaited = nullptr;
      }
      handle_.resume();
    }
    if (promise.error) std::rethrow_exception(promise.error);
    return Progress::Done;
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Routine(Handle handle) : handle_(handle) {}

  Handle handle_;
};

}  // namespace rondel
