// How a group's GPUs reach each other: over NCCL, or staged through the host.
//
// It is settled inside the first operation on a GPU, once the ranks have agreed on that operation.
// So ranks connect at the same point, whatever order and thread their calls came in.
#pragma once

#include "engine/exchange.hpp"
#include "engine/gpu_access.hpp"
#include "engine/path.hpp"
#include "transport/nccl.hpp"
#include "transport/staging.hpp"

namespace rondel {

class GpuRoute {
 public:
  // The exchange and the executor are the host's.
  GpuRoute(const Topology& topology, int world_rank, HostTransport& host, Exchange& exchange,
           Executor& executor, const bool& may_block, Traffic& traffic)
      : topology_(topology),
        world_rank_(world_rank),
        host_(host),
        exchange_(exchange),
        host_executor_(executor),
        may_block_(may_block),
        traffic_(traffic) {}

  // If the ranks find that they cannot connect, each sets `refusal`, and they stay in step.
  Routine connect(std::shared_ptr<GpuAccess> access, std::optional<Error>& refusal);
  // Lets every rank's queued work finish, and closes NCCL.
  Routine close(std::uint64_t group);
  // Throws the error that NCCL has met on its own, if there is one.
  void check();
  Nccl* give_up_nccl() { return std::exchange(nccl_is_open_, false) ? &*nccl_ : nullptr; }

  bool is_used() const { return access_ != nullptr; }
  bool is_connected() const { return path_.has_value(); }
  bool uses_nccl() const { return nccl_.has_value(); }
  const Path& path() const { return *path_; }

 private:
  Routine close_nccl(std::uint64_t group);

  const Topology& topology_;
  const int world_rank_;
  HostTransport& host_;
  Exchange& exchange_;
  Executor& host_executor_;
  const bool& may_block_;
  Traffic& traffic_;

  std::shared_ptr<GpuAccess> access_;
  std::optional<Nccl> nccl_;
  std::optional<Staging> staging_;
  std::optional<Executor> executor_;
  std::optional<Path> path_;
  bool nccl_is_open_ = false;
};

}  // namespace rondel
