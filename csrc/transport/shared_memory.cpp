#include "transport/shared_memory.hpp"

#include <fcntl.h>
#include <linux/memfd.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <random>
#include <system_error>
#include <utility>
#include <vector>

#include "device/error.hpp"

namespace rondel {

int open_memory_file(const std::string& name) {
  return int(syscall(SYS_memfd_create, name.c_str(), MFD_CLOEXEC));
}

void prefer_node(std::byte* data, std::size_t bytes, int node) {
  const std::uintptr_t page = getpagesize(), start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + page - 1) / page * page,
                       end = (start + bytes) / page * page;
  std::vector<std::uint64_t> mask(node / 64 + 2);  // The kernel ignores the last bit.
  mask[node / 64] = std::uint64_t(1) << node % 64;
  if (first < end)
    syscall(SYS_mbind, first, end - first, MPOL_PREFERRED, mask.data(), 64 * mask.size(), 0);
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
  // Huge pages need an address that is aligned as the file's offsets are.
  const std::size_t slack = bytes_ >= kHugePageBytes ? kHugePageBytes : 0, page = getpagesize();
  const std::size_t length = (bytes_ + page - 1) / page * page;
  void* const room = mmap(nullptr, length + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) fail("mapping " + std::to_string(bytes_) + " bytes");
  const std::size_t before = slack ? -reinterpret_cast<std::uintptr_t>(room) % slack : 0;
  data_ = static_cast<std::byte*>(room) + before;
  if (mmap(data_, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(room, length + slack);
    errno = error;
    fail("mapping " + std::to_string(bytes_) + " bytes");
  }
  if (before > 0) munmap(room, before);
  if (slack > before) munmap(data_ + length, slack - before);
}

void SharedMemory::fail(const std::string& what) {
  const std::string reason = std::generic_category().message(errno);
  if (file_ >= 0) close(file_);
  throw Error(what + " failed: " + reason);
}

}  // namespace rondel
