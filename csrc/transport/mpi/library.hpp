// The few MPI calls that the core makes, found at run time in the library that mpi4py loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "device/kernel.hpp"

namespace rondel {

class MpiLibrary {
 public:
  // Wide enough for any library's handle: a pointer in Open MPI, an int in MPICH.
  using Handle = std::uintptr_t;

  struct Description {
    std::string module;  // the path of mpi4py's extension module
    std::size_t handle_bytes;
    Handle byte_type, in_place;
    std::map<DType, Handle> types;  // those that it reduces
    std::map<KernelOp, Handle> ops;
  };
  static std::shared_ptr<MpiLibrary> open(const Description& description);
  virtual ~MpiLibrary() = default;

  // Each returns a request, which `test` completes.
  virtual Handle send(Handle comm, int peer, const std::byte* data, std::size_t bytes) = 0;
  virtual Handle receive(Handle comm, int peer, std::byte* data, std::size_t bytes) = 0;
  // Receives a message only if it has come already. A receive from any source must be made so:
  // MPICH loses messages when one that is waiting meets both its host's and the network's.
  virtual std::optional<Handle> claim(Handle comm, int peer, std::byte* data,
                                      std::size_t bytes) = 0;
  virtual Handle allreduce(Handle comm, std::byte* data, std::size_t count, DType dtype,
                           KernelOp kernel_op) = 0;
  virtual bool reduces(DType dtype, KernelOp kernel_op) const = 0;
  virtual bool test(Handle request) = 0;
  virtual void cancel(Handle request) noexcept = 0;
  // Lets the library push out what it has queued.
  virtual void poke(Handle comm, int peer) = 0;
};

}  // namespace rondel
