// A library's own collectives, which may add inside switches. As in a transport, no call blocks.
#pragma once

#include <cstddef>
#include <span>

#include "device/kernel.hpp"

namespace rondel {

class Vendor {
 public:
  enum class Kind { Allreduce, Broadcast, Allgather, ReduceScatter };

  struct Call {  // data that only moves is bytes, with no kernel_op
    Kind kind;
    const std::byte* input;
    std::byte* output;  // for an allreduce or a broadcast, it may be the input
    std::size_t count;  // of the smaller of the two
    DType dtype = DType::UInt8;
    KernelOp kernel_op = KernelOp::Convert;
    int root = 0;
  };

  virtual ~Vendor() = default;
  // Every rank gets the same answers.
  virtual bool has(Kind kind, DType dtype, KernelOp kernel_op) const = 0;
  // Whether it has an average that multiplies by 1/n, rounded to no fewer bits than a float32 has.
  virtual bool has_rounded_mean(DType) const { return false; }
  virtual std::size_t most_bytes() const = 0;
  // Whether it runs many calls as one. If not, `start` takes only one.
  virtual bool fuses() const { return false; }

  // The earlier calls must have finished.
  virtual void start(std::span<const Call> calls) = 0;
  // Whether work that is given to the device from now on sees the result.
  virtual bool finished() = 0;
};

}  // namespace rondel
