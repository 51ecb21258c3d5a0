// Compiles kernels.cu, whose text is built in, for one kind of GPU.
#pragma once

#include <cstddef>

#include "device/library.hpp"

namespace rondel::nvrtc {

enum class Result : unsigned { Success = 0, InvalidOption = 5 };
using Program = struct OpaqueProgram*;
using Texts = const char* const*;

// clang-format off
#define RONDEL_NVRTC_FUNCTIONS(X) \
  X(version, nvrtcVersion, "", Result(int*, int*)) \
  X(error_text, nvrtcGetErrorString, "", const char*(Result)) \
  X(create, nvrtcCreateProgram, "", Result(Program*, const char*, const char*, int, Texts, Texts)) \
  X(destroy, nvrtcDestroyProgram, "", Result(Program*)) \
  X(compile, nvrtcCompileProgram, "", Result(Program, int, Texts)) \
  X(log_size, nvrtcGetProgramLogSize, "", Result(Program, std::size_t*)) \
  X(log, nvrtcGetProgramLog, "", Result(Program, char*)) \
  X(cubin_size, nvrtcGetCUBINSize, "", Result(Program, std::size_t*)) \
  X(cubin, nvrtcGetCUBIN, "", Result(Program, char*))
// clang-format on

struct Compiled {
  std::string cubin;
  std::string log;  // warnings, and the registers and stack that the kernel takes
};

// `architecture` is 90 for sm_90. `driver_major` is the newest CUDA that the driver runs.
Compiled compile_kernels(const std::string& path, int architecture, int driver_major);

}  // namespace rondel::nvrtc
