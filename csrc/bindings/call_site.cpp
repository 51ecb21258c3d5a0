#include "bindings/call_site.hpp"

#include <nanobind/nanobind.h>
// Python.h must come first.
#include <frameobject.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace nb = nanobind;

namespace rondel {
namespace {

// Every call passes through here, and decoding a line number takes longer than a small allreduce.
struct Code {
  nb::object keep;  // so that no other code object takes its address
  bool skipped = false;
  std::string file;
  std::unordered_map<int, std::shared_ptr<const std::string>> sites;  // by instruction
};

struct Cache {
  std::vector<std::string> skipped_folders;
  std::unordered_map<PyObject*, Code> codes;
};

thread_local std::shared_ptr<const std::string> given_site;

Cache& cache() {
  static Cache* const instance = new Cache;  // never destroyed: Python may be gone by then
  return *instance;
}

Code& code_of(PyFrameObject* frame) {
  constexpr std::size_t kMostCodes = 4096;
  nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  auto known = cache().codes.find(code.ptr());
  if (known == cache().codes.end()) {
    const auto encoded =
        nb::borrow<nb::bytes>(code.attr("co_filename").attr("encode")("utf-8", "backslashreplace"));
    const std::string_view path(encoded.c_str(), encoded.size());
    const bool skipped = path.starts_with("<frozen ") ||
                         std::ranges::any_of(cache().skipped_folders, [&](const auto& folder) {
                           return path.starts_with(folder);
                         });
    if (cache().codes.size() >= kMostCodes) cache().codes.clear();
    const std::string file(path.substr(path.rfind('/') + 1));
    known = cache().codes.emplace(code.ptr(), Code{code, skipped, file, {}}).first;
  }
  return known->second;
}

int instruction(PyFrameObject* frame) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(frame);
#else
  return frame->f_lasti;
#endif
}

}  // namespace

void skip_frames_in(std::string folder) {
  cache().skipped_folders.push_back(std::move(folder));
  cache().codes.clear();
}

void set_call_site(std::optional<std::string> site) {
  given_site = site ? std::make_shared<const std::string>(std::move(*site)) : nullptr;
}

std::shared_ptr<const std::string> call_site() {
  if (given_site) return given_site;
  nb::object held = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (held) {
    auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
    Code& code = code_of(frame);
    if (!code.skipped) {
      std::shared_ptr<const std::string>& site = code.sites[instruction(frame)];
      if (!site) {
        site = std::make_shared<std::string>(code.file + ":" +
                                             std::to_string(PyFrame_GetLineNumber(frame)));
      }
      return site;
    }
    held = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return nullptr;
}

}  // namespace rondel
