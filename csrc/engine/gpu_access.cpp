#include "engine/gpu_access.hpp"

#include <cstdio>
#include <cstdlib>

namespace rondel {

GpuAccess::GpuAccess(Gpu& gpu, Wish wish, const std::string& nccl_path, std::string problem)
    : gpu(gpu), wish(wish), nccl_problem(std::move(problem)) {
  try {
    if (!nccl_path.empty()) nccl.emplace(nccl_path);
  } catch (const Error& error) {
    nccl_problem = error.what();
  }
}

GpuAccess::Result GpuAccess::finish() {
  const std::lock_guard lock(mutex_);
  while (!pending_.empty() && gpu.has_reached(pending_.front().ready)) pending_.pop_front();
  return pending_.emplace_back(Result{gpu.mark(gpu.stream()), ++results_});
}

void GpuAccess::hand_over(const Result& result, cu::Stream stream) {
  const std::lock_guard lock(mutex_);
  if (failure_ && result.number >= first_disowned_) throw *failure_;
  gpu.hold(stream, result.ready);
  last_handed_over_ = std::max(last_handed_over_, result.number);
}

void GpuAccess::disown_pending(const Error& error) {
  const std::lock_guard lock(mutex_);
  while (!pending_.empty() && !gpu.is_pending(pending_.front().ready)) pending_.pop_front();
  first_disowned_ = pending_.empty() ? results_ + 1 : pending_.front().number;
  failure_ = error;
  if (last_handed_over_ < first_disowned_) return;
  std::fprintf(stderr,
               "rondel.RondelError: %s\nThe GPU was about to go on with a result that will never "
               "come, so this rank ends.\n",
               error.what());
  std::_Exit(1);
}

}  // namespace rondel
