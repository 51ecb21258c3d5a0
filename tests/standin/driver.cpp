// The calls of libcuda that Rondel makes, defined against the real cuda.h.
#include <pthread.h>

#include <cstdio>
#include <cstring>
#include <string_view>

#include "graph.hpp"

using namespace standin;

struct CUctx_st {
  int device;
};

namespace {

bool initialized = false;
thread_local std::vector<CUcontext> contexts;

Lock enter_context() {
  current_device();
  return enter();
}

// Rondel has a thread that looks at events all the time, for which nobody waits.
bool only_watches() {
  char name[16];
  pthread_getname_np(pthread_self(), name, sizeof(name));
  return std::string_view(name) == "rondel-gpu";
}

}  // namespace

int standin::current_device() {
  if (contexts.empty()) fail("a call on a thread with no current context");
  return contexts.back()->device;
}

CUresult cuDriverGetVersion(int* version) {
  *version = setting("STANDIN_DRIVER_VERSION", 13000);
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  initialized = setting("STANDIN_GPUS", 8) > 0;
  return initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult result, const char** name) {
  *name = result == CUDA_ERROR_NO_DEVICE       ? "CUDA_ERROR_NO_DEVICE"
          : result == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
                                               : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  return cuGetErrorName(result, text);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *device = ordinal;
  return ordinal < setting("STANDIN_GPUS", 8) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const int architecture = setting("STANDIN_ARCHITECTURE", 90);
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? architecture / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? architecture % 10
           : attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED   ? 1
                                                                       : -1;
  return *value < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid, device + 1, sizeof(*uuid));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  if (length < 13) return CUDA_ERROR_INVALID_VALUE;
  std::snprintf(text, length, "0000:%02x:00.0", bus_of(device));
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  Lock lock = enter_context();
  count("host waits");
  want_all();
  await(lock, all_are_done);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = new CUctx_st{device};
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (contexts.size() > 4) fail("contexts are pushed and never popped");
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  current_device();
  *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  current_device();
  *lowest = 0;
  *highest = -5;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  const Lock lock = enter_context();
  if (flags != CU_STREAM_NON_BLOCKING) fail("this stream would take turns with the default stream");
  if (priority != -5) fail("this stream would queue behind the backward pass");
  *stream = new_stream();
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock = enter_context();
  // A test removes waits: 1 those of Rondel's stream, and 2 those of the default stream.
  if (setting("STANDIN_DROP_WAITS", 0) == (stream ? 1 : 2)) return CUDA_SUCCESS;
  wait(lock, stream, event);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  current_device();
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock = enter_context();
  record(event, stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Lock lock = enter_context();
  require_safe("cuEventQuery");
  if (event->graph) fail("an event of a capture was queried");
  const Point& point = *event->point;
  if (!point.stream || point.stream->done >= point.position) return CUDA_SUCCESS;
  // One look is no wait. Only a caller that keeps asking sets the GPU going. Like a real GPU, it
  // also goes by itself in the end.
  if (only_watches() ? ++event->glances > 5 : ++event->queries > 2) want(point);
  if (!only_watches() && event->queries == 2) count("host waits");
  return CUDA_ERROR_NOT_READY;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  CUmemPoolProps expected{};
  expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()};
  *pool = reinterpret_cast<CUmemoryPool>(contexts.back());
  return std::memcmp(properties, &expected, sizeof(expected)) ? CUDA_ERROR_INVALID_VALUE
                                                              : CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  const Lock lock = enter_context();
  if (!pool || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (setting("STANDIN_OUT_OF_MEMORY", 0)) return CUDA_ERROR_OUT_OF_MEMORY;
  count("allocations");
  *address = allocate(bytes, stream);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  Lock lock = enter_context();
  require_safe("cuMemAlloc");
  count("allocations");
  const CUstream stream = new_stream();
  *address = allocate(bytes, stream);
  await(lock, [point = end_of(stream)] { return want(point); });
  return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  Lock lock = enter_context();
  release(address, stream);
  if (resolve(stream)->is_host) await(lock, [point = end_of(stream)] { return want(point); });
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) {
  const Lock lock = enter_context();
  if (!(flags & CU_MEMHOSTALLOC_DEVICEMAP)) fail("kernels cannot reach this pinned memory");
  require_safe("cuMemHostAlloc");
  count("allocations");
  *memory = allocate_pinned(bytes);
  return CUDA_SUCCESS;
}

// Into memory that is not pinned, the real call returns only once the copy is done.
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  Lock lock = enter_context();
  const Point copied = enqueue(stream, [=] {
    return std::memcpy(to, reach(reinterpret_cast<void*>(from), bytes), bytes), true;
  });
  await(lock, [=] { return want(copied); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  Lock lock = enter_context();
  submit(lock, stream, [=](Lock& held) {
    const Point copied = enqueue(stream, [=] {
      return std::memcpy(reach(reinterpret_cast<void*>(to), bytes),
                         reach(reinterpret_cast<void*>(from), bytes), bytes),
             true;
    });
    if (resolve(stream)->is_host) await(held, [=] { return want(copied); });
  });
  return CUDA_SUCCESS;
}
