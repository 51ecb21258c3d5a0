// Rondel's real kernels.cu, compiled for the host and run one thread after another. With it come
// the calls that compile, load and launch, so that a job need not wait for the real NVRTC.
#include <nvrtc.h>

#include <cstring>
#include <map>
#include <string_view>
#include <utility>

#include "graph.hpp"

namespace {
struct {
  unsigned x;
} blockIdx, threadIdx;
}  // namespace
#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#define __global__ __attribute__((visibility("hidden")))
#define __grid_constant__
#define __launch_bounds__(...)
#include "device/cuda/kernels.cu"

using namespace standin;
using namespace rondel;

struct CUfunc_st {
  void (*run)(const Batch&);  // the entry point would copy its argument for every thread
  rondel::DType type;
  bool has_run = false;
};

namespace {

#define ENTRY(name, T) {"rondel_" #name, {rondel::run<T>, rondel::DType::name}},
std::map<std::string_view, CUfunc_st> functions{RONDEL_TYPES(ENTRY)};

constexpr char kCubin[] = "a stand-in's CUBIN";
std::vector<std::pair<const char*, std::size_t>> touched;  // by kernels, since the last look
bool notes_touches = false;

void* aligned(const void* address, std::size_t count, rondel::DType type) {
  const std::size_t size = rondel::size_of(type);
  if (reinterpret_cast<std::size_t>(address) % size != 0) fail("a misaligned address");
  return reach(address, count * size);
}

}  // namespace

extern "C" void standin_note_touches(bool on) {
  const Lock lock = enter();
  notes_touches = on;
  touched.clear();
}

// How many of these bytes kernels have read or written since, each counted every time.
extern "C" std::size_t standin_touches(const char* start, std::size_t bytes) {
  const Lock lock = enter();
  std::size_t total = 0;
  for (const auto& [other, length] : touched)
    total += std::max<std::ptrdiff_t>(
        std::min(start + bytes, other + length) - std::max(start, other), 0);
  return total;
}

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = setting("STANDIN_NVRTC_MAJOR", 13);
  *minor = 0;
  return NVRTC_SUCCESS;
}
const char* nvrtcGetErrorString(nvrtcResult) { return "a stand-in's error"; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram*, const char*, const char*, int, const char* const*,
                               const char* const*) {
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t* size) { return *size = 1, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) { return *log = 0, NVRTC_SUCCESS; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t* size) {
  return *size = sizeof(kCubin), NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char* cubin) {
  return std::strcpy(cubin, kCubin), NVRTC_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  current_device();
  const bool valid = !std::memcmp(image, kCubin, 4) || !std::memcmp(image, "\177ELF", 4);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  current_device();
  if (!functions.contains(name)) return CUDA_ERROR_NOT_FOUND;
  *function = &functions.at(name);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned,
                        CUstream stream, void** arguments, void**) {
  current_device();
  Lock lock = enter();
  if (blocks == 0 || blocks >> 31 || grid_y * grid_z * block_y * block_z != 1 || threads > 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Batch batch = *static_cast<Batch*>(arguments[0]);
  if (batch.kernel.from != function->type) fail("a kernel was launched on another type");
  if (!std::exchange(function->has_run, true) && batch.segments[0].count > 0) {
    fail("a kernel's first launch has work to do, so it would be loaded beside a collective");
  }
  count("launches");
  for (int index = 0; notes_touches && index < batch.count; ++index) {
    const auto& [out, first, second, items] = batch.segments[index];
    touched.emplace_back(static_cast<char*>(out), items * rondel::size_of(batch.kernel.to));
    for (const void* in : {first, second})
      touched.emplace_back(static_cast<const char*>(in),
                           in ? items * rondel::size_of(batch.kernel.from) : 0);
  }
  const Work work = [=]() mutable {
    const rondel::Kernel& kernel = batch.kernel;
    for (int index = 0; index < batch.count; ++index) {
      auto& [out, first, second, count] = batch.segments[index];
      out = aligned(out, count, kernel.to);
      first = aligned(first, count, kernel.from);
      if (kernel.kernel_op != rondel::KernelOp::Convert)
        second = aligned(second, count, kernel.from);
    }
    // Backwards, since a GPU promises no order.
    for (blockIdx.x = blocks; blockIdx.x-- > 0;) {
      for (threadIdx.x = threads; threadIdx.x-- > 0;) function->run(batch);
    }
    return true;
  };
  submit(lock, stream, [=](Lock& held) {
    const Point done = enqueue(stream, work);
    if (resolve(stream)->is_host) await(held, [=] { return want(done); });
  });
  return CUDA_SUCCESS;
}
