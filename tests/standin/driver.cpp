// The calls of libcuda that Rondel makes, defined against the real cuda.h.
#include <cstring>
#include <vector>

#include "machine.hpp"

using namespace standin;

struct CUctx_st {
  int device;
};
struct CUevent_st {
  Point point;  // one that was never recorded counts as reached
  int queries = 0;
};

namespace {

bool initialized = false;
thread_local std::vector<CUcontext> contexts;

Lock enter_context() {
  current_device();
  return enter();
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

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const Lock lock = enter_context();
  *status =
      resolve(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  Lock lock = enter_context();
  // A test removes waits: 1 those of Rondel's stream, and 2 those of the default stream.
  if (setting("STANDIN_DROP_WAITS", 0) == (stream ? 1 : 2)) return CUDA_SUCCESS;
  if (resolve(stream)->is_host) {
    await(lock, [point = event->point] { return want(point); });
  } else {
    enqueue_wait(stream, event->point);
  }
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  current_device();
  *event = new CUevent_st;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock = enter_context();
  event->point = end_of(stream);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Lock lock = enter_context();
  // One look is no wait. Only a caller that keeps asking sets the GPU going.
  const Point& point = event->point;
  const bool reached =
      ++event->queries > 2 ? want(point) : !point.stream || point.stream->done >= point.position;
  return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  CUmemPoolProps expected{};
  expected.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()};
  *pool = reinterpret_cast<CUmemoryPool>(contexts.back());
  return std::memcmp(properties, &expected, sizeof(expected)) ? CUDA_ERROR_INVALID_VALUE
                                                              : CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream) {
  const Lock lock = enter_context();
  if (!pool || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (setting("STANDIN_OUT_OF_MEMORY", 0)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = allocate(bytes, stream);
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
  *memory = allocate_pinned(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  Lock lock = enter_context();
  const Point copied = enqueue(stream, [=] {
    return std::memcpy(reach(reinterpret_cast<void*>(to), bytes),
                       reach(reinterpret_cast<void*>(from), bytes), bytes),
           true;
  });
  if (resolve(stream)->is_host) await(lock, [=] { return want(copied); });
  return CUDA_SUCCESS;
}
