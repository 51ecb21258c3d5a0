#include "transport/nccl_library.hpp"

namespace rondel::nccl {

std::string version_text(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // the encoding changed at 2.9
  return std::to_string(version / major) + "." + std::to_string(version % major / 100) + "." +
         std::to_string(version % 100);
}

Calls::Calls(const std::string& path) {
  const Library library(path);
  library.find(get_version, "ncclGetVersion");
  get_version(&version);
  if (version < kOldestVersion) {
    throw Error(path + " is NCCL " + version_text(version) + ", but Rondel needs " +
                version_text(kOldestVersion) + " or later");
  }
  RONDEL_NCCL_FUNCTIONS(RONDEL_FIND)
}

void Calls::check(Result result, const char* call) const {
  if (result == Result::Success || result == Result::InProgress) return;
  const std::string detail = last_error(nullptr);
  throw Error(std::string(call) + " failed: " + error_text(result) +
              (detail.empty() ? "" : "\n" + detail) +
              "\nNCCL_DEBUG=INFO shows more. RONDEL_TRANSPORT=mpi does without NCCL" +
              (result == Result::InvalidUsage ? ", and lets ranks share a GPU." : "."));
}

}  // namespace rondel::nccl
