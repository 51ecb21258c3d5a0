#include "transport/mpi/library.hpp"

#include <dlfcn.h>

#include "device/error.hpp"

namespace rondel {
namespace {

constexpr int kTag = 0;  // each process set has a communicator of its own

struct Status {  // MPI_Status is 20 to 32 bytes, by library
  alignas(8) std::byte opaque[64];
};

template <class Native>
class Calls final : public MpiLibrary {
 public:
  explicit Calls(const Description& description)
      : module_(dlopen(description.module.c_str(), RTLD_LAZY | RTLD_NOLOAD)),
        byte_(Native(description.byte_type)),
        description_(description) {
    if (!module_) throw Error("mpi4py's module " + description.module + " is not loaded");
    find(isend_, "MPI_Isend");
    find(irecv_, "MPI_Irecv");
    find(improbe_, "MPI_Improbe");
    find(imrecv_, "MPI_Imrecv");
    find(iallreduce_, "MPI_Iallreduce");
    find(test_, "MPI_Test");
    find(cancel_, "MPI_Cancel");
    find(iprobe_, "MPI_Iprobe");
    find(error_string_, "MPI_Error_string");
  }

  Handle send(Handle comm, int peer, const std::byte* data, std::size_t bytes) override {
    Native request;
    check(isend_(data, int(bytes), byte_, peer, kTag, Native(comm), &request), "MPI_Isend");
    return Handle(request);
  }

  Handle receive(Handle comm, int peer, std::byte* data, std::size_t bytes) override {
    Native request;
    check(irecv_(data, int(bytes), byte_, peer, kTag, Native(comm), &request), "MPI_Irecv");
    return Handle(request);
  }

  std::optional<Handle> claim(Handle comm, int peer, std::byte* data, std::size_t bytes) override {
    int found = 0;
    Native message, request;
    Status status;
    check(improbe_(peer, kTag, Native(comm), &found, &message, &status), "MPI_Improbe");
    if (!found) return std::nullopt;
    check(imrecv_(data, int(bytes), byte_, &message, &request), "MPI_Imrecv");
    return Handle(request);
  }

  Handle allreduce(Handle comm, std::byte* data, std::size_t count, DType dtype,
                   KernelOp kernel_op) override {
    const void* in_place = reinterpret_cast<void*>(description_.in_place);
    Native request;
    check(iallreduce_(in_place, data, int(count), Native(description_.types.at(dtype)),
                      Native(description_.ops.at(kernel_op)), Native(comm), &request),
          "MPI_Iallreduce");
    return Handle(request);
  }

  bool reduces(DType dtype, KernelOp kernel_op) const override {
    return description_.types.contains(dtype) && description_.ops.contains(kernel_op);
  }

  bool test(Handle handle) override {
    Native request = Native(handle);
    int done = 0;
    Status status;
    check(test_(&request, &done, &status), "MPI_Test");
    return done != 0;
  }

  void cancel(Handle handle) noexcept override {
    Native request = Native(handle);
    cancel_(&request);  // the job has failed already, so there is nobody to tell
  }

  void poke(Handle comm, int peer) override {
    int found = 0;
    Status status;
    check(iprobe_(peer, kTag + 1, Native(comm), &found, &status), "MPI_Iprobe");
  }

 private:
  template <class Function>
  void find(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(module_, name));
    if (!function) throw Error(std::string("the MPI library has no ") + name);
  }

  void check(int code, const char* call) {
    if (code == 0) return;
    char text[2048] = "";
    int length = 0;
    error_string_(code, text, &length);
    throw Error(std::string(call) + " failed: " + text);
  }

  void* module_;  // stays open: MPI cannot be unloaded
  Native byte_;
  const Description description_;
  int (*iallreduce_)(const void*, void*, int, Native, Native, Native, Native*);
  int (*isend_)(const void*, int, Native, int, int, Native, Native*);
  int (*irecv_)(void*, int, Native, int, int, Native, Native*);
  int (*improbe_)(int, int, Native, int*, Native*, Status*);
  int (*imrecv_)(void*, int, Native, Native*, Native*);
  int (*test_)(Native*, int*, Status*);
  int (*cancel_)(Native*);
  int (*iprobe_)(int, int, Native, int*, Status*);
  int (*error_string_)(int, char*, int*);
};

}  // namespace

std::shared_ptr<MpiLibrary> MpiLibrary::open(const Description& description) {
  if (description.handle_bytes == 4) return std::make_shared<Calls<std::uint32_t>>(description);
  return std::make_shared<Calls<std::uint64_t>>(description);
}

}  // namespace rondel
