// A rank's GPU, from `init()` to `shutdown()`, and how results pass from Rondel's stream to the
// program's. Any thread may use it.
//
// An operation on a GPU counts as done once all of its work is queued. Its caller's stream then
// waits for that work, and the host goes on.
#pragma once

#include "engine/gpu_watch.hpp"
#include "engine/timer.hpp"
#include "transport/nccl.hpp"

namespace rondel {

class GpuAccess {
 public:
  enum class GpuTransport { Auto, Nccl, Staging };

  // If `nccl_path` cannot be used, that is an error only once NCCL turns out to be needed.
  GpuAccess(Gpu& gpu, GpuTransport requested, const std::string& nccl_path,
            std::string nccl_problem);

  // Makes the stream wait for the result. Throws if it will never be right.
  void hand_over(const GpuWatch::Result& result, cu::Stream stream);

  // Aborts the communicators, which lets the streams go on with whatever is in memory. If the
  // program has been handed such a result it might train on it or save it, so the process ends
  // instead. It first waits for `pause`, in which another rank may print the error and end the job.
  void abort(std::span<Nccl* const> communicators, const Error& error, std::chrono::seconds pause);
  // A call to CUDA or NCCL cannot be interrupted. This ends the process, with the error, unless it
  // is dropped within a few seconds.
  static std::unique_ptr<Timer> deadline(const Error& error, std::chrono::seconds pause);

  Gpu& gpu;
  const GpuTransport requested;
  std::optional<nccl::Calls> nccl;
  std::string nccl_problem;
  GpuWatch watch;

 private:
  std::mutex mutex_;
  std::uint64_t last_handed_over_ = 0, first_disowned_ = 0;
  std::optional<Error> failure_;
};

}  // namespace rondel
