#include "engine/gpu_access.hpp"

#include <cstdio>

#include "engine/exit.hpp"

namespace rondel {
namespace {

std::string last_words(const Error& error, const char* reason) {
  return std::string("rondel.") + class_of(error.cause()) + ": " + error.what() + "\n" + reason +
         ", so this rank ends.\n";
}

}  // namespace

GpuAccess::GpuAccess(Gpu& gpu, GpuTransport requested, const std::string& nccl_path,
                     std::string problem)
    : gpu(gpu), requested(requested), nccl_problem(std::move(problem)), watch(gpu) {
  try {
    if (!nccl_path.empty()) nccl.emplace(nccl_path);
  } catch (const Error& error) {
    nccl_problem = error.what();
  }
}

void GpuAccess::hand_over(const GpuWatch::Result& result, cu::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (failure_ && result.number >= first_disowned_) throw *failure_;
  gpu.hold(stream, result.ready);
  last_handed_over_ = std::max(last_handed_over_, result.number);
}

std::unique_ptr<Timer> GpuAccess::deadline(const Error& error, std::chrono::seconds pause) {
  constexpr double kSeconds = 10;
  return std::make_unique<Timer>(kSeconds + double(pause.count()),
                                 last_words(error, "A call to CUDA or NCCL does not return"), 1,
                                 error.cause());
}

void GpuAccess::abort(std::span<Nccl* const> communicators, const Error& error,
                      std::chrono::seconds pause) {
  const auto limit = deadline(error, pause);
  const std::lock_guard lock(mutex_);
  first_disowned_ = watch.first_unready();
  failure_ = error;
  // NCCL's abort would also wait until every graph that uses the communicator is destroyed.
  const char* reason = watch.has_graph()
                           ? "A CUDA graph holds calls whose replays would never be right"
                       : last_handed_over_ >= first_disowned_
                           ? "The GPU was about to go on with a result that will never come"
                           : nullptr;
  if (!reason) return Nccl::abort(communicators);
  std::this_thread::sleep_for(pause);
  std::fputs(last_words(error, reason).c_str(), stderr);
  SuddenExit::now(1, error.cause());
}

}  // namespace rondel
