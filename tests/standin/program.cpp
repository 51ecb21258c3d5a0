// What a program does with a GPU beside Rondel: the calls behind the stand-ins for CuPy and torch.
#include <cstring>
#include <utility>
#include <vector>

#include "machine.hpp"

using namespace standin;

namespace {

struct DlpackTensor {
  void* data;
  int device_type, device_id, rank;
};
struct DlpackTable {
  void* earlier[5];
  int (*view)(void*, DlpackTensor*);
};

int (*plain_view)(void*, DlpackTensor*) = nullptr;
bool gate_is_open = true;

}  // namespace

extern "C" {

CUstream standin_new_stream(bool is_host) {
  const Lock lock = enter();
  CUstream stream = new_stream();
  stream->is_host = is_host;
  return stream;
}

std::size_t standin_count(const char* what) {
  const Lock lock = enter();
  return count_of(what);
}

// Makes DLPack's table of a library say that every tensor with dimensions is on a GPU.
void standin_pose_in_dlpack(DlpackTable* table) {
  plain_view = std::exchange(table->view, [](void* object, DlpackTensor* view) {
    const int status = plain_view(object, view);
    if (status == 0 && view->rank > 0) view->device_type = 2;
    return status;
  });
}

void standin_follow(CUstream stream, CUstream other) {
  const Lock lock = enter();
  enqueue_wait(stream, end_of(other));
}

void standin_run_ahead() {
  const Lock lock = enter();
  want_all();
}

void standin_synchronize(CUstream stream) {
  Lock lock = enter();
  count("host waits");
  await(lock, [point = end_of(stream)] { return want(point); });
}

// Like a kernel that runs until the gate is opened.
void standin_close_gate(CUstream stream) {
  const Lock lock = enter();
  gate_is_open = false;
  enqueue(stream, [] { return gate_is_open; });
}

void standin_open_gate() {
  const Lock lock = enter();
  gate_is_open = true;
  announce();
}

CUdeviceptr standin_allocate(std::size_t bytes, CUstream stream) {
  const Lock lock = enter();
  return allocate(bytes, stream);
}

void standin_free(CUdeviceptr address, CUstream stream) {
  const Lock lock = enter();
  release(address, stream);
}

std::size_t standin_allocated_bytes() {
  const Lock lock = enter();
  return allocated_bytes();
}

void standin_admit_host_memory() { admit_host_memory(); }

void standin_upload(void* to, const std::byte* from, std::size_t bytes, CUstream stream) {
  const Lock lock = enter();
  enqueue(stream, [to, data = std::vector(from, from + bytes)] {
    return std::memcpy(reach(to, data.size()), data.data(), data.size()), true;
  });
}

// `to` must last until the stream has been synchronized.
void standin_download(void* to, const void* from, std::size_t bytes, CUstream stream) {
  const Lock lock = enter();
  enqueue(stream, [=] { return std::memcpy(to, reach(from, bytes), bytes), true; });
}

// Copies `count` items, each from and to an address of its own.
void standin_copy_items(void** to, void** from, std::size_t count, std::size_t bytes,
                        CUstream stream) {
  const Lock lock = enter();
  enqueue(stream, [=, to = std::vector(to, to + count), from = std::vector(from, from + count)] {
    for (std::size_t i = 0; i < count; ++i)
      std::memcpy(reach(to[i], bytes), reach(from[i], bytes), bytes);
    return true;
  });
}
}
