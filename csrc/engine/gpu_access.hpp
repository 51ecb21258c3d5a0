// A rank's GPU, from `init()` to `shutdown()`, and how results pass from Rondel's stream to the
// program's. Any thread may use it.
//
// An operation on a GPU counts as done once all of its work is queued. Its caller's stream then
// waits for that work, and the host goes on.
#pragma once

#include <deque>
#include <optional>

#include "device/cuda/gpu.hpp"
#include "transport/nccl_library.hpp"

namespace rondel {

class GpuAccess {
 public:
  enum class Wish { Auto, Nccl, Staging };

  // If `nccl_path` cannot be used, that is an error only once NCCL turns out to be needed.
  GpuAccess(Gpu& gpu, Wish wish, const std::string& nccl_path, std::string nccl_problem);

  struct Result {
    Event ready;
    std::uint64_t number = 0;  // results become ready in this order
  };
  // For all that is on Rondel's stream now.
  Result finish();
  // Makes the stream wait for the result. Throws if it will never be right.
  void hand_over(const Result& result, cu::Stream stream);
  // Call before aborting NCCL, which lets the streams go on with whatever is in memory. If the
  // program has been handed such a result it might train on it or save it, so the process ends.
  void disown_pending(const Error& error);

  Gpu& gpu;
  const Wish wish;
  std::optional<nccl::Calls> nccl;
  std::string nccl_problem;

 private:
  std::mutex mutex_;
  std::deque<Result> pending_;
  std::uint64_t results_ = 0, last_handed_over_ = 0, first_disowned_ = 0;
  std::optional<Error> failure_;
};

}  // namespace rondel
