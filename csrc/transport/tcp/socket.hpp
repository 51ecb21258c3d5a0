// Sockets that never block, and the epoll that waits for them.
#pragma once

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

namespace rondel::tcp {

using Clock = std::chrono::steady_clock;

struct Endpoint {
  Endpoint() = default;
  // The address is numeric, of IPv4 or IPv6.
  Endpoint(const std::string& address, int port);

  sockaddr_storage storage{};
  socklen_t bytes = 0;  // 0 while the endpoint is unknown
  std::string text;
};

// A connection has ended, or could not begin.
struct Broken : std::runtime_error {
  explicit Broken(int number);
  explicit Broken(const char* text, int number) : std::runtime_error(text), number(number) {}

  int number;  // an errno, or 0 if the other end has closed the connection
};

// What all of this process's sockets have done.
struct Statistics {
  std::atomic<std::uint64_t> open, opened, control_bytes;
};
Statistics& statistics();

// A forked child closes its copies at once. Otherwise a rank's DataLoader workers would keep its
// connections open, and its peers would not see it die.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept { swap(other); }
  Socket& operator=(Socket other) noexcept { return swap(other), *this; }
  ~Socket();

  // Port 0 picks a free port. The address "::" takes IPv4 too.
  static Socket listen(const Endpoint& endpoint);
  static Socket connect(const Endpoint& endpoint);
  // Returns no socket if nobody is waiting.
  Socket accept() const;

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  int port() const;

  // Both return how many bytes have moved, which is 0 if the call would block.
  std::size_t send(std::span<iovec> parts) const;
  std::size_t receive(std::span<iovec> parts) const;
  std::size_t send(const void* data, std::size_t bytes) const;
  std::size_t receive(void* data, std::size_t bytes) const;

  bool is_all_acknowledged() const;
  void acknowledge_now() const;

 private:
  template <class Call>
  static Socket open(Call call);
  void set(int level, int option, int value) const;
  void tune() const;
  void suit(const Endpoint& endpoint) const;
  void swap(Socket& other) {
    std::swap(descriptor_, other.descriptor_);
    std::swap(forks_, other.forks_);
  }

  int descriptor_ = -1;
  unsigned forks_ = 0;  // that had led to the process which opened the socket
};

class Epoll {
 public:
  Epoll();
  Epoll(const Epoll&) = delete;
  ~Epoll();

  int descriptor() const { return descriptor_; }
  // Begins to watch the descriptor, or changes what for. Events carry `tag`.
  void watch(int descriptor, std::uint32_t events, int tag) const;
  void forget(int descriptor) const;
  std::span<epoll_event> wait(std::span<epoll_event> room, Clock::duration limit) const;

 private:
  const int descriptor_;
};

}  // namespace rondel::tcp
