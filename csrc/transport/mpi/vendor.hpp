// MPI's own allreduce, on host memory.
#pragma once

#include <cstring>

#include "device/dispatch.hpp"
#include "transport/mpi/library.hpp"
#include "transport/vendor.hpp"

namespace rondel {

class MpiVendor final : public Vendor {
 public:
  MpiVendor(MpiLibrary& mpi, MpiLibrary::Handle comm) : mpi_(mpi), comm_(comm) {}

  bool has(Kind kind, DType dtype, KernelOp kernel_op) const override {
    return kind == Kind::Allreduce && mpi_.reduces(dtype, kernel_op);
  }
  std::size_t most_bytes() const override { return 1 << 30; }  // MPI counts in an int

  void start(std::span<const Call> calls) override {
    const Call& call = calls.front();
    // Always in place: out of place, Open MPI adds in another order, and the bits would differ.
    if (call.input != call.output)
      std::memcpy(call.output, call.input, call.count * size_of(call.dtype));
    request_ = mpi_.allreduce(comm_, call.output, call.count, call.dtype, call.kernel_op);
  }
  bool finished() override { return mpi_.test(request_); }

 private:
  MpiLibrary& mpi_;
  MpiLibrary::Handle comm_, request_ = 0;
};

}  // namespace rondel
