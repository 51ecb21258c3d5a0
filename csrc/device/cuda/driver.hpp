// The part of CUDA's driver API that Rondel uses, declared here so that building needs no CUDA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/library.hpp"

namespace rondel::cu {

enum class Result : unsigned { Success = 0, OutOfMemory = 2, NotReady = 600 };
enum class Attribute : unsigned { Major = 75, Minor = 76, HasMemoryPools = 115 };
enum class Capture : unsigned { None = 0, Active = 1 };
enum class CaptureMode : unsigned { Relaxed = 2 };
constexpr unsigned kNonBlockingStream = 1, kEventWithoutTiming = 2, kMappedOnDevice = 2;
constexpr unsigned kDestructorIsNotAwaited = 1, kMoveReference = 1;

using Address = unsigned long long;
using Context = struct OpaqueContext*;
using Event = struct OpaqueEvent*;
using Function = struct OpaqueFunction*;
using Graph = struct OpaqueGraph*;
using Module = struct OpaqueModule*;
using Node = struct OpaqueNode*;
using Pool = struct OpaquePool*;
using Stream = struct OpaqueStream*;
using UserObject = struct OpaqueUserObject*;

inline Address address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

struct Uuid {
  char bytes[16];
  bool operator==(const Uuid&) const = default;
};

struct PoolProperties {
  unsigned allocation_type = 1;  // pinned, which here means that it does not migrate
  unsigned handle_types = 0;
  unsigned location_type = 1;  // a device
  int device = 0;
  void* unused[9] = {};
};

// clang-format off
#define RONDEL_DRIVER_FUNCTIONS(X) \
  X(version, cuDriverGetVersion, "", Result(int*)) \
  X(init, cuInit, "", Result(unsigned)) \
  X(error_name, cuGetErrorName, "", Result(Result, const char**)) \
  X(error_text, cuGetErrorString, "", Result(Result, const char**)) \
  X(device, cuDeviceGet, "", Result(int*, int)) \
  X(attribute, cuDeviceGetAttribute, "", Result(int*, Attribute, int)) \
  X(uuid, cuDeviceGetUuid, "_v2", Result(Uuid*, int)) \
  X(bus, cuDeviceGetPCIBusId, "", Result(char*, int, int)) \
  X(retain_context, cuDevicePrimaryCtxRetain, "", Result(Context*, int)) \
  X(push_context, cuCtxPushCurrent, "_v2", Result(Context)) \
  X(pop_context, cuCtxPopCurrent, "_v2", Result(Context*)) \
  X(synchronize, cuCtxSynchronize, "", Result()) \
  X(priorities, cuCtxGetStreamPriorityRange, "", Result(int*, int*)) \
  X(create_stream, cuStreamCreateWithPriority, "", Result(Stream*, unsigned, int)) \
  X(swap_capture_mode, cuThreadExchangeStreamCaptureMode, "", Result(CaptureMode*)) \
  X(create_object, cuUserObjectCreate, "", \
    Result(UserObject*, void*, void (*)(void*), unsigned, unsigned)) \
  X(attach_object, cuGraphRetainUserObject, "", Result(Graph, UserObject, unsigned, unsigned)) \
  X(wait_event, cuStreamWaitEvent, "", Result(Stream, Event, unsigned)) \
  X(create_event, cuEventCreate, "", Result(Event*, unsigned)) \
  X(record_event, cuEventRecord, "", Result(Event, Stream)) \
  X(query_event, cuEventQuery, "", Result(Event)) \
  X(create_pool, cuMemPoolCreate, "", Result(Pool*, const PoolProperties*)) \
  X(allocate, cuMemAllocFromPoolAsync, "", Result(Address*, std::size_t, Pool, Stream)) \
  X(allocate_now, cuMemAlloc, "_v2", Result(Address*, std::size_t)) \
  X(free, cuMemFreeAsync, "", Result(Address, Stream)) \
  X(allocate_pinned, cuMemHostAlloc, "", Result(void**, std::size_t, unsigned)) \
  X(copy, cuMemcpyDtoDAsync, "_v2", Result(Address, Address, std::size_t, Stream)) \
  X(download, cuMemcpyDtoHAsync, "_v2", Result(void*, Address, std::size_t, Stream)) \
  X(load_module, cuModuleLoadData, "", Result(Module*, const void*)) \
  X(function, cuModuleGetFunction, "", Result(Function*, Module, const char*)) \
  X(launch, cuLaunchKernel, "", Result(Function, unsigned, unsigned, unsigned, unsigned, unsigned, \
                                       unsigned, unsigned, Stream, void**, void**))
// clang-format on

struct Driver {
  // Starts the driver, or says why it cannot serve.
  explicit Driver(const std::string& path);
  // `doing` completes "CUDA failed to ...".
  void check(Result result, const char* doing) const;

  RONDEL_DRIVER_FUNCTIONS(RONDEL_DECLARE)
  // cuStreamGetCaptureInfo_v2. The version that cuda.h now declares needs a driver of CUDA 12.3.
  Result (*capture)(Stream, Capture*, std::uint64_t*, Graph*, const Node**, std::size_t*) = nullptr;
  int major = 0;  // of the newest CUDA that it runs
};

}  // namespace rondel::cu
