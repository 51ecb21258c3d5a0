#include "device/cuda/nvrtc.hpp"

#include <memory>
#include <vector>

namespace rondel::nvrtc {
namespace {

struct Source {
  const char* name;
  const char* text;
};
constexpr Source kSources[] = {
// kernels.cu, then its headers
#include "cuda_sources.inc"
};

struct Calls {
  RONDEL_NVRTC_FUNCTIONS(RONDEL_DECLARE)

  explicit Calls(const Library& library) { RONDEL_NVRTC_FUNCTIONS(RONDEL_FIND) }

  void check(Result result) const {
    if (result != Result::Success) throw Error(std::string("NVRTC failed: ") + error_text(result));
  }
};

std::string package(int major) {
  return major == 12 ? "`pip install -U nvidia-cuda-nvrtc-cu12`"
                     : "`pip install -U 'nvidia-cuda-nvrtc==" + std::to_string(major) + ".*'`";
}

}  // namespace

Compiled compile_kernels(const std::string& path, int architecture, int driver_major) {
  const Library library(path);
  Result (*version)(int*, int*);
  library.find(version, "nvrtcVersion");
  int major = 0, minor = 0;
  version(&major, &minor);
  const auto refuse = [&](const std::string& problem, int wanted) {
    throw Error("NVRTC " + std::to_string(major) + "." + std::to_string(minor) + " (" + path +
                ") " + problem + ". Get another with " + package(wanted) +
                ", and if need be name it in RONDEL_NVRTC_LIBRARY.");
  };
  if (major < 12) refuse("is too old: Rondel needs 12.0", driver_major);
  if (major > driver_major) {
    refuse("is too new for a driver of CUDA " + std::to_string(driver_major), driver_major);
  }

  const Calls calls(library);
  std::vector<const char*> names, texts;
  for (const Source& source : kSources) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  Program program = nullptr;
  calls.check(
      calls.create(&program, texts[0], names[0], int(texts.size()) - 1, &texts[1], &names[1]));
  const std::unique_ptr<Program, decltype(calls.destroy)> owner(&program, calls.destroy);

  const std::string gpu = "sm_" + std::to_string(architecture), target = "-arch=" + gpu;
  const char* const options[] = {
      target.c_str(),      "--std=c++20", "--device-as-default-execution-space", "--device-int128",
      "--fmad=false",  // the CPU's bits
      "--ptxas-options=-v"};
  const Result result = calls.compile(program, int(std::size(options)), options);
  const auto fetch = [&](auto size_of, auto get) {
    std::size_t size = 0;
    calls.check(size_of(program, &size));
    std::string text(size, '\0');
    calls.check(get(program, text.data()));
    return text;
  };
  const std::string log = fetch(calls.log_size, calls.log).c_str();
  if (result == Result::InvalidOption) {
    // CUDA 13 has dropped the GPUs before Turing.
    refuse("cannot compile for this GPU, an " + gpu, architecture < 75 ? 12 : driver_major);
  }
  if (result != Result::Success) throw Error("NVRTC failed on Rondel's kernels:\n" + log);
  return {fetch(calls.cubin_size, calls.cubin), log};
}

}  // namespace rondel::nvrtc
