// Memory that the ranks of one host share. It is a memfd, so it takes no room in /dev/shm, only the
// job's user can open it, and it goes with the last process, even after SIGKILL.
#pragma once

#include <cstddef>
#include <string>

namespace rondel {

constexpr std::size_t kHugePageBytes = 2 << 20;

// Opens a new file that lives in memory, or returns -1. Older C libraries lack `memfd_create`.
int open_memory_file(const std::string& name);

// Asks that untouched pages come from this memory node, whoever touches them. It is only advice.
void prefer_node(std::byte* data, std::size_t bytes, int node);

class SharedMemory {
 public:
  // New memory, full of zeros. Pages cost nothing until they are touched.
  explicit SharedMemory(std::size_t bytes);
  // Another process's memory, by its `address()`.
  SharedMemory(std::size_t bytes, const std::string& address);
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  std::string address() const;
  // Frees the descriptor, once the other processes have mapped the memory.
  void close_file();
  std::byte* data() const { return data_; }
  std::size_t bytes() const { return bytes_; }

 private:
  void map();
  [[noreturn]] void fail(const std::string& what);

  std::size_t bytes_;
  std::string name_;
  int file_ = -1;
  std::byte* data_ = nullptr;
};

}  // namespace rondel
