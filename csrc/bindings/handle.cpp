#include "bindings/handle.hpp"

#include "engine/callers.hpp"
#include "engine/diagnostics.hpp"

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
  bool gpu_is_behind = false;  // it works in order, so there is no need to ask of the later ones
  for (auto& entry : old) {
    const Operation& operation = *entry.first;
    const bool is_queued = operation.is_done() && operation.reached_gpu && operation.result.ready;
    if (!(is_queued && gpu_is_behind) && operation.is_over()) continue;
    gpu_is_behind |= is_queued;
    abandoned().push_back(std::move(entry));
  }
}

thread_local bool is_in_background = false, has_called = false;

Error timeout(const std::string& call, double limit, const std::string& diagnosis) {
  char seconds[32];
  std::snprintf(seconds, sizeof(seconds), "%g", limit);
  return Error(call + " has not finished within its timeout of " + seconds + " s.\n" + diagnosis +
                   "Look for what keeps the other ranks, or raise the timeout.",
               Cause::Stall);
}

}  // namespace

void work_in_background() { is_in_background = true; }

void count_this_thread() {
  if (is_in_background) return;
  thread_local const std::unique_ptr<Callers::Member> member = [] {
    has_called = true;
    const nb::object stacks = nb::module_::import_("rondel._runtime.stacks");
    return nb::cast<bool>(stacks.attr("is_pythons_thread")()) ? std::make_unique<Callers::Member>()
                                                              : nullptr;
  }();
}

bool is_calling_thread() { return has_called; }

void wait_for_gpu(const Gpu& gpu, const Event& event) {
  using namespace std::chrono_literals;
  for (const Clock::time_point start = Clock::now(); !gpu.has_reached(event);) {
    {
      const nb::gil_scoped_release released;
      std::this_thread::sleep_for(
          std::clamp<Clock::duration>((Clock::now() - start) / 64, 5us, 5ms));
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

Handle::Handle(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation,
               nb::object owners, Subject subject)
    : engine_(std::move(engine)),
      operation_(std::move(operation)),
      owners_(std::move(owners)),
      subject_(std::move(subject)) {
  count_this_thread();
  if (!abandoned().empty()) release_finished();
}

Handle::~Handle() {
  if (!operation_ || (waiter_ && waiter_->guards_memory) || operation_->is_over()) return;
  abandoned().emplace_back(operation_, std::move(owners_));
}

void Handle::wait_until_done(double limit) {
  using Seconds = std::chrono::duration<double>;
  constexpr double kBetweenSignalChecks = 0.05, kTimeForDiagnosis = 1;
  Operation& operation = *operation_;
  count_this_thread();
  if (engine_->is_traced()) operation.awaited_since.store(Clock::now(), std::memory_order_relaxed);
  // The first wait has its event even if it takes no time, which shows that the call was hidden.
  if (std::exchange(was_awaited_, true) && operation.is_done()) return;
  const ProfilerEvent event(ProfilerEvent::kWait, subject_);
  if (operation.is_done()) return;
  operation.limit.store(limit, std::memory_order_relaxed);
  std::atomic<bool>& wanted = is_in_background ? operation.polled : operation.awaited;
  std::optional<Callers::Blocked> blocked;
  if (!is_in_background) blocked.emplace();
  // The clock stands still while the process is suspended.
  for (double waited = 0;;) {
    wanted.store(true, std::memory_order_relaxed);
    const double turn = std::min(kBetweenSignalChecks, limit);
    {
      const nb::gil_scoped_release released;
      if (engine_->wait(operation, std::chrono::ceil<Clock::duration>(Seconds(turn)))) return;
    }
    if (PyErr_CheckSignals() != 0) {
      wanted.store(false, std::memory_order_relaxed);
      throw nb::python_error();
    }
    if ((waited += turn) < limit) continue;
    const std::string diagnosis = engine_->diagnosis_since(
        Clock::now() - std::chrono::ceil<Clock::duration>(Seconds(waited)));
    // A program that polls with a short limit would not want to wait for the watchdog.
    if (diagnosis.empty() && limit >= 0.5 && waited < limit + kTimeForDiagnosis) continue;
    wanted.store(false, std::memory_order_relaxed);
    const nb::gil_scoped_release released;
    throw timeout(engine_->describe(operation), limit, diagnosis);
  }
}

void Handle::wait(const Stream* stream, double limit) {
  wait_until_done(limit);
  if (operation_->error) throw *operation_->error;
  if (!operation_->access || !operation_->call.spec.carries_data()) return;
  if (!stream) throw nb::value_error("an operation on a GPU is awaited on a stream");
  if (stream->graph != operation_->graph) {
    throw Error(
        describe_call(operation_->call) +
            (operation_->graph
                 ? " was captured in a CUDA graph, so synchronize it before that capture ends"
                 : " began before the capture of a CUDA graph, so synchronize it outside the "
                   "capture"),
        Cause::Usage);
  }
  operation_->access->hand_over(operation_->result, stream->stream);
  waiter_ = *stream;
}

void Handle::extend() {
  if (waiter_) operation_->result.ready = operation_->access->gpu.mark(waiter_->stream);
}

void Handle::copy_result(std::byte* to) {
  const Range result = operation_->output.all();
  if (!operation_->spill) return;  // rows with no bytes in them
  if (waiter_) {
    operation_->access->gpu.move_out(std::move(operation_->spill), to, result.bytes(),
                                     waiter_->stream);
  } else {
    const nb::gil_scoped_release released;
    Cpu().copy({to, result.bytes()}, result);
  }
}

}  // namespace rondel
