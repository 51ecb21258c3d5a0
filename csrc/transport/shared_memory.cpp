#include "transport/shared_memory.hpp"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "device/error.hpp"

namespace rondel {

int open_memory_file(const std::string& name) {
  return int(syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC));
}

SharedMemory::SharedMemory(std::size_t bytes) : bytes_(bytes) {
  std::random_device random;
  name_ = "rondel-" + std::to_string(random()) + "-" + std::to_string(random());
  file_ = open_memory_file(name_);
  if (file_ < 0) fail("memfd_create");
  if (fchmod(file_, 0600) != 0 || ftruncate(file_, off_t(bytes)) != 0) fail("sizing a memfd");
  map();
}

SharedMemory::SharedMemory(std::size_t bytes, const std::string& address) : bytes_(bytes) {
  const std::string path = address.substr(0, address.find(' '));
  name_ = address.substr(path.size() + 1);
  // In another pid namespace the path can lead to a stranger's file, so check before opening it.
  std::string target(256, '\0');
  if (readlink(path.c_str(), target.data(), target.size()) < 0) fail("reading " + path);
  if (!target.starts_with("/memfd:" + name_ + " ")) {
    throw Error(path + " is not the other rank's memory: the ranks do not share process ids");
  }
  file_ = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file_ < 0) fail("opening " + path);
  map();
}

SharedMemory::~SharedMemory() {
  munmap(data_, bytes_);
  close_file();
}

void SharedMemory::close_file() {
  if (file_ >= 0) close(std::exchange(file_, -1));
}

std::string SharedMemory::address() const {
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file_) + " " + name_;
}

void SharedMemory::map() {
  void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0);
  if (data == MAP_FAILED) fail("mapping " + std::to_string(bytes_) + " bytes");
  data_ = static_cast<std::byte*>(data);
}

void SharedMemory::fail(const std::string& what) {
  const std::string reason = std::generic_category().message(errno);
  if (file_ >= 0) close(file_);
  throw Error(what + " failed: " + reason);
}

}  // namespace rondel
