// The means by which an operation's data is moved and added: on the host, or on a GPU.
#pragma once

#include "engine/executor.hpp"
#include "transport/vendor.hpp"

namespace rondel {

struct Path {
  Device& device;
  Executor& executor;
  Vendor& vendor;
  bool vendor_is_faster;  // than the executor, so that `auto` takes it
};

}  // namespace rondel
