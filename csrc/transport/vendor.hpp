// A library's own collectives, which may add inside switches. As in a transport, no call blocks.
#pragma once

#include <cstddef>

#include "device/kernel.hpp"

namespace rondel {

class Vendor {
 public:
  enum class Kind { Allreduce, Broadcast, Allgather, ReduceScatter };

  struct Call {  // data that only moves is bytes, with no verb
    Kind kind;
    const std::byte* input;
    std::byte* output;  // for an allreduce or a broadcast, it may be the input
    std::size_t count;  // of the smaller of the two
    DType dtype = DType::UInt8;
    Verb verb = Verb::Convert;
    int root = 0;
  };

  virtual ~Vendor() = default;
  // Every rank gets the same answers.
  virtual bool has(Kind kind, DType dtype, Verb verb) const = 0;
  virtual std::size_t most_bytes() const = 0;

  // One call at a time.
  virtual void start(const Call& call) = 0;
  // Whether work that is given to the device from now on sees the result.
  virtual bool finished() = 0;
};

}  // namespace rondel
