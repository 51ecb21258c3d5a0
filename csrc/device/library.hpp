// A shared library that is opened at run time, so that the core need not link it.
#pragma once

#include <dlfcn.h>

#include <string>

#include "device/error.hpp"

namespace rondel {

class Library {
 public:
  // A library stays open for good, since CUDA and NCCL have threads of their own.
  explicit Library(const std::string& path) : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW)) {
    if (!handle_) throw Error(dlerror());
  }

  template <class Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (!function) throw Error(path_ + " has no function " + name);
  }

 private:
  std::string path_;
  void* handle_;
};

// A library's functions are listed as X(member, name, suffix of its symbol, type). The tests check
// each list against the library's own header.
#define RONDEL_DECLARE(member, name, suffix, ...) std::add_pointer_t<__VA_ARGS__> member = nullptr;
#define RONDEL_FIND(member, name, suffix, ...) library.find(member, #name suffix);

}  // namespace rondel
