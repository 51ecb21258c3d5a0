// Compiles only if what the core declares by hand is what NVIDIA's headers declare.
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "device/cuda/driver.hpp"
#include "device/cuda/nvrtc.hpp"
#include "transport/nccl_library.hpp"
// Their macros must not touch Rondel's names.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <nccl.h>
#include <nvrtc.h>

// NVIDIA's type for one of Rondel's.
template <class T>
struct Theirs : std::type_identity<T> {};
template <class T>
struct Theirs<T*> : std::type_identity<typename Theirs<T>::type*> {};
template <class T>
struct Theirs<const T> : std::type_identity<const typename Theirs<T>::type> {};
template <class Result, class... Arguments>
struct Theirs<Result(Arguments...)>
    : std::type_identity<typename Theirs<Result>::type(typename Theirs<Arguments>::type...)> {};

#define OPAQUE(ours, theirs) \
  template <>                \
  struct Theirs<rondel::ours> : std::type_identity<theirs> {};
#define PLAIN(ours, theirs) \
  OPAQUE(ours, theirs)      \
  static_assert(sizeof(rondel::ours) == sizeof(theirs) && alignof(rondel::ours) == alignof(theirs));
// clang-format off
OPAQUE(cu::OpaqueContext, CUctx_st)
OPAQUE(cu::OpaqueEvent, CUevent_st)
OPAQUE(cu::OpaqueFunction, CUfunc_st)
OPAQUE(cu::OpaqueGraph, CUgraph_st)
OPAQUE(cu::OpaqueNode, CUgraphNode_st)
OPAQUE(cu::OpaqueUserObject, CUuserObject_st)
OPAQUE(cu::OpaqueModule, CUmod_st)
OPAQUE(cu::OpaquePool, CUmemPoolHandle_st)
OPAQUE(cu::OpaqueStream, CUstream_st)
OPAQUE(nccl::OpaqueComm, ncclComm)
OPAQUE(nccl::Config, ncclConfig_t)
OPAQUE(nvrtc::OpaqueProgram, _nvrtcProgram)
PLAIN(cu::Result, CUresult)
PLAIN(cu::Attribute, CUdevice_attribute)
PLAIN(cu::CaptureMode, CUstreamCaptureMode)
PLAIN(cu::Capture, CUstreamCaptureStatus)
PLAIN(cu::Uuid, CUuuid)
PLAIN(cu::PoolProperties, CUmemPoolProps)
PLAIN(nccl::Result, ncclResult_t)
PLAIN(nccl::Op, ncclRedOp_t)
PLAIN(nccl::Type, ncclDataType_t)
PLAIN(nccl::Id, ncclUniqueId)
PLAIN(nvrtc::Result, nvrtcResult)

// The header turns a name into that of its newest symbol.
#define TEXT(name) #name
#define FUNCTION(member, name, suffix, ...) \
  static_assert(std::is_same_v<Theirs<__VA_ARGS__>::type, decltype(::name)>, #name); \
  static_assert(std::string_view(TEXT(name)) == #name suffix, #name);
#define CONSTANT(ours, theirs) static_assert(long(ours) == long(theirs), #theirs);
#define FIELD(ours, our_field, theirs, their_field) \
  static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field), #their_field);

namespace rondel::cu {
RONDEL_DRIVER_FUNCTIONS(FUNCTION)
CONSTANT(Result::Success, CUDA_SUCCESS)
CONSTANT(Result::OutOfMemory, CUDA_ERROR_OUT_OF_MEMORY)
CONSTANT(Result::NotReady, CUDA_ERROR_NOT_READY)
CONSTANT(Attribute::Major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
CONSTANT(Attribute::Minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
CONSTANT(Attribute::HasMemoryPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
static_assert(std::is_same_v<Theirs<decltype(Driver::capture)>::type, PFN_cuStreamGetCaptureInfo_v11030>);
CONSTANT(CaptureMode::Relaxed, CU_STREAM_CAPTURE_MODE_RELAXED)
CONSTANT(kDestructorIsNotAwaited, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
CONSTANT(kMoveReference, CU_GRAPH_USER_OBJECT_MOVE)
CONSTANT(Capture::Active, CU_STREAM_CAPTURE_STATUS_ACTIVE)
CONSTANT(Capture::None, CU_STREAM_CAPTURE_STATUS_NONE)
CONSTANT(kNonBlockingStream, CU_STREAM_NON_BLOCKING)
CONSTANT(kEventWithoutTiming, CU_EVENT_DISABLE_TIMING)
CONSTANT(kMappedOnDevice, CU_MEMHOSTALLOC_DEVICEMAP)
CONSTANT(PoolProperties().allocation_type, CU_MEM_ALLOCATION_TYPE_PINNED)
CONSTANT(PoolProperties().handle_types, CU_MEM_HANDLE_TYPE_NONE)
CONSTANT(PoolProperties().location_type, CU_MEM_LOCATION_TYPE_DEVICE)
FIELD(PoolProperties, allocation_type, CUmemPoolProps, allocType)
FIELD(PoolProperties, handle_types, CUmemPoolProps, handleTypes)
FIELD(PoolProperties, location_type, CUmemPoolProps, location.type)
FIELD(PoolProperties, device, CUmemPoolProps, location.id)
}

namespace rondel::nvrtc {
RONDEL_NVRTC_FUNCTIONS(FUNCTION)
CONSTANT(Result::Success, NVRTC_SUCCESS)
CONSTANT(Result::InvalidOption, NVRTC_ERROR_INVALID_OPTION)
}

namespace rondel::nccl {
RONDEL_NCCL_FUNCTIONS(FUNCTION)
CONSTANT(Result::Success, ncclSuccess)
CONSTANT(Result::InvalidUsage, ncclInvalidUsage)
CONSTANT(Result::InProgress, ncclInProgress)
CONSTANT(Op::Sum, ncclSum)
CONSTANT(Op::Product, ncclProd)
CONSTANT(Op::Max, ncclMax)
CONSTANT(Op::Min, ncclMin)
CONSTANT(Op::Average, ncclAvg)
CONSTANT(Type::Int8, ncclInt8)
CONSTANT(Type::UInt8, ncclUint8)
CONSTANT(Type::Int32, ncclInt32)
CONSTANT(Type::UInt32, ncclUint32)
CONSTANT(Type::Int64, ncclInt64)
CONSTANT(Type::UInt64, ncclUint64)
CONSTANT(Type::Float16, ncclFloat16)
CONSTANT(Type::Float32, ncclFloat32)
CONSTANT(Type::Float64, ncclFloat64)
CONSTANT(Type::BFloat16, ncclBfloat16)
CONSTANT(kOldestVersion, NCCL_VERSION(2, 27, 0))

constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
CONSTANT(Config().magic, kDefaults.magic)
CONSTANT(Config().cluster_size, kDefaults.cgaClusterSize)
CONSTANT(Config().size, offsetof(ncclConfig_t, minCTAs))
FIELD(Config, size, ncclConfig_t, size)
FIELD(Config, magic, ncclConfig_t, magic)
FIELD(Config, version, ncclConfig_t, version)
FIELD(Config, blocking, ncclConfig_t, blocking)
FIELD(Config, cluster_size, ncclConfig_t, cgaClusterSize)
}
// clang-format on
