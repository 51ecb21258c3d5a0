// Python's hold on an operation, and on the objects that own its memory. All of it needs the GIL.
#pragma once

#include "bindings/bindings.hpp"
#include "bindings/profiler.hpp"
#include "bindings/stream.hpp"
#include "engine/engine.hpp"

namespace rondel {

// As one that makes calls. One that Python did not start, such as autograd's, works for another.
void count_this_thread();

// Whether this thread has made a call or waited for one, other than in the background.
bool is_calling_thread();

// For a thread that waits only on the program's behalf, and so is in no deadlock.
void work_in_background();

// Blocks without the GIL until the GPU has reached the event. Ctrl-C interrupts it.
void wait_for_gpu(const Gpu& gpu, const Event& event);

class Handle {
 public:
  Handle(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation, nb::object owners,
         Subject subject = {});
  Handle(Handle&&) = default;
  // If the operation is still in flight, its memory is kept until it is not.
  ~Handle();

  Operation& operation() const { return *operation_; }
  // Blocks without the GIL, and raises the operation's error. Ctrl-C abandons only the wait.
  // On a GPU it blocks only until the work is queued, and makes the stream wait for the rest.
  void wait(const Stream* stream, double limit = INFINITY);
  // Only the first part of `wait`: it neither raises the operation's error nor touches a stream.
  // After `limit` seconds it raises a StallError, and the operation stays in flight.
  void wait_until_done(double limit = INFINITY);
  // Fetches a spilled result. It comes after `wait`, on the same stream.
  void copy_result(std::byte* to);
  // Makes the result include what has been queued on that stream since `wait`, such as a last copy.
  void extend();

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Operation> operation_;
  nb::object owners_;
  Subject subject_;
  bool was_awaited_ = false;
  std::optional<Stream> waiter_;
};

}  // namespace rondel
