// The part of NCCL's API that Rondel uses, declared here so that building needs no NCCL.
#pragma once

#include <climits>

#include "device/cuda/driver.hpp"

namespace rondel::nccl {

enum class Result : unsigned { Success = 0, InvalidUsage = 5, InProgress = 7 };
enum class Op : unsigned { Sum = 0, Product = 1, Max = 2, Min = 3, Average = 4 };
enum class Type : unsigned {
  Int8 = 0,
  UInt8 = 1,
  Int32 = 2,
  UInt32 = 3,
  Int64 = 4,
  UInt64 = 5,
  Float16 = 6,
  Float32 = 7,
  Float64 = 8,
  BFloat16 = 9,
};

using Comm = struct OpaqueComm*;

struct Id {
  char bytes[128];
};

// Older versions are not safe with several communicators in one process.
constexpr int kOldestVersion = 22700;

// The start of NCCL's struct, which only ever grows. NCCL fills in the rest.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = 1;  // otherwise NCCL starts a thread for every call
  int cluster_size = INT_MIN;
};

// clang-format off
#define RONDEL_NCCL_FUNCTIONS(X) \
  X(get_version, ncclGetVersion, "", Result(int*)) \
  X(error_text, ncclGetErrorString, "", const char*(Result)) \
  X(last_error, ncclGetLastError, "", const char*(Comm)) \
  X(new_id, ncclGetUniqueId, "", Result(Id*)) \
  X(init, ncclCommInitRankConfig, "", Result(Comm*, int, Id, int, Config*)) \
  X(state, ncclCommGetAsyncError, "", Result(Comm, Result*)) \
  X(finalize, ncclCommFinalize, "", Result(Comm)) \
  X(destroy, ncclCommDestroy, "", Result(Comm)) \
  X(abort, ncclCommAbort, "", Result(Comm)) \
  X(group_start, ncclGroupStart, "", Result()) \
  X(group_end, ncclGroupEnd, "", Result()) \
  X(send, ncclSend, "", Result(const void*, std::size_t, Type, int, Comm, cu::Stream)) \
  X(receive, ncclRecv, "", Result(void*, std::size_t, Type, int, Comm, cu::Stream)) \
  X(allreduce, ncclAllReduce, "", \
    Result(const void*, void*, std::size_t, Type, Op, Comm, cu::Stream)) \
  X(reduce_scatter, ncclReduceScatter, "", \
    Result(const void*, void*, std::size_t, Type, Op, Comm, cu::Stream)) \
  X(broadcast, ncclBroadcast, "", \
    Result(const void*, void*, std::size_t, Type, int, Comm, cu::Stream)) \
  X(allgather, ncclAllGather, "", Result(const void*, void*, std::size_t, Type, Comm, cu::Stream))
// clang-format on

struct Calls {
  // Loads NCCL, or says why it cannot serve.
  explicit Calls(const std::string& path);
  // Throws unless the call has succeeded, or is in progress.
  void check(Result result, const char* call) const;

  RONDEL_NCCL_FUNCTIONS(RONDEL_DECLARE)
  int version = 0;
};

// "2.29.7"
std::string version_text(int version);

}  // namespace rondel::nccl
