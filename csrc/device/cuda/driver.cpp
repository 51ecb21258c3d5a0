#include "device/cuda/driver.hpp"

namespace rondel::cu {

Driver::Driver(const std::string& path) {
  const Library library(path);
  int code = 0;
  library.find(version, "cuDriverGetVersion");
  version(&code);
  major = code / 1000;
  if (major < 12) {
    throw Error("the NVIDIA driver runs CUDA up to " + std::to_string(major) + "." +
                std::to_string(code % 1000 / 10) +
                ", but Rondel needs 12.0. Install driver 525 or later.");
  }
  RONDEL_DRIVER_FUNCTIONS(RONDEL_FIND)
  library.find(capture, "cuStreamGetCaptureInfo_v2");
  check(init(0), "start; check that nvidia-smi lists a GPU, and CUDA_VISIBLE_DEVICES");
}

void Driver::check(Result result, const char* doing) const {
  if (result == Result::Success) return;
  const char *name = nullptr, *text = nullptr;
  error_name(result, &name);
  error_text(result, &text);
  throw Error("CUDA failed to " + std::string(doing) + ": " + (text ? text : "unknown error") +
              " (" + (name ? name : std::to_string(unsigned(result))) + ")" +
              (result == Result::OutOfMemory
                   ? ". Rondel and NCCL allocate outside torch's cache: leave them some memory, "
                     "as with torch.cuda.set_per_process_memory_fraction(0.95)."
                   : ""));
}

}  // namespace rondel::cu
