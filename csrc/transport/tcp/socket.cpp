#include "transport/tcp/socket.hpp"

#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <system_error>

#include "device/error.hpp"

namespace rondel::tcp {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// The descriptors that a forked child must close. Threads outlive main(), so it is never destroyed.
struct Registry {
  static Registry& only() {
    static Registry* const registry = [] {
      pthread_atfork([] { only().mutex.lock(); }, [] { only().mutex.unlock(); }, in_child);
      return new Registry;
    }();
    return *registry;
  }
  static void in_child() {
    Registry& registry = only();
    for (const int descriptor : std::exchange(registry.descriptors, {})) close(descriptor);
    ++registry.forks;
    registry.statistics.open = 0;
    registry.mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> descriptors;
  unsigned forks = 0;
  Statistics statistics{};
};

std::string text_of(int number) { return std::generic_category().message(number); }

std::size_t moved(ssize_t count) {
  if (count >= 0) return count;
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw Broken(errno);
}

std::size_t received(ssize_t count) { return count == 0 ? throw Broken(0) : moved(count); }

msghdr message_of(std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return message;
}

}  // namespace

Endpoint::Endpoint(const std::string& address, int port) {
  addrinfo wanted{}, *found = nullptr;
  wanted.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  wanted.ai_socktype = SOCK_STREAM;
  const std::string service = std::to_string(port);
  if (port < 0 || port > 65535 || getaddrinfo(address.c_str(), service.c_str(), &wanted, &found))
    throw Error("'" + address + "' and " + service + " are not an address and a port");
  std::memcpy(&storage, found->ai_addr, bytes = found->ai_addrlen);
  freeaddrinfo(found);
  text = (storage.ss_family == AF_INET6 ? "[" + address + "]" : address) + ":" + service;
}

Broken::Broken(int number)
    : std::runtime_error(number ? text_of(number) : "Connection closed"), number(number) {}

Statistics& statistics() { return Registry::only().statistics; }

template <class Call>
Socket Socket::open(Call call) {
  Registry& registry = Registry::only();
  const std::lock_guard lock(registry.mutex);
  Socket socket;
  if ((socket.descriptor_ = call()) < 0) throw Broken(errno);
  socket.forks_ = registry.forks;
  registry.descriptors.insert(socket.descriptor_);
  ++registry.statistics.open, ++registry.statistics.opened;
  return socket;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  Registry& registry = Registry::only();
  const std::lock_guard lock(registry.mutex);
  if (forks_ != registry.forks) return;
  registry.descriptors.erase(descriptor_);
  --registry.statistics.open;
  close(descriptor_);
}

Socket Socket::listen(const Endpoint& endpoint) {
  const int family = endpoint.storage.ss_family;
  Socket listener = open([&] { return socket(family, SOCK_STREAM | kFlags, 0); });
  listener.set(SOL_SOCKET, SO_REUSEADDR, 1);
  if (family == AF_INET6) listener.set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  listener.suit(endpoint);
  const auto* address = reinterpret_cast<const sockaddr*>(&endpoint.storage);
  if (bind(listener.descriptor_, address, endpoint.bytes) || ::listen(listener.descriptor_, 4096))
    throw Broken(errno);
  return listener;
}

Socket Socket::connect(const Endpoint& endpoint) {
  Socket own = open([&] { return socket(endpoint.storage.ss_family, SOCK_STREAM | kFlags, 0); });
  own.tune();
  own.suit(endpoint);
  const auto* address = reinterpret_cast<const sockaddr*>(&endpoint.storage);
  if (::connect(own.descriptor_, address, endpoint.bytes) && errno != EINPROGRESS)
    throw Broken(errno);
  return own;
}

Socket Socket::accept() const {
  try {
    Socket own = open([&] { return accept4(descriptor_, nullptr, nullptr, kFlags); });
    own.tune();
    return own;
  } catch (const Broken& broken) {
    if (broken.number == EAGAIN || broken.number == ECONNABORTED) return {};
    throw;
  }
}

void Socket::set(int level, int option, int value) const {
  setsockopt(descriptor_, level, option, &value, sizeof(value));
}

// Keep-alive probes end an idle connection three minutes after its link was cut. They also keep a
// firewall from forgetting the connection during a long evaluation.
void Socket::tune() const {
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set(IPPROTO_TCP, TCP_KEEPCNT, 12);
}

// Loopback has no congestion, and a control that paces its packets, as BBR does, only costs time.
// An accepted socket inherits the listener's.
void Socket::suit(const Endpoint& endpoint) const {
  if (endpoint.text.starts_with("127."))
    setsockopt(descriptor_, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
}

int Socket::port() const {
  sockaddr_in6 own{};  // The port lies at the same place in an address of IPv4.
  socklen_t bytes = sizeof(own);
  if (getsockname(descriptor_, reinterpret_cast<sockaddr*>(&own), &bytes)) throw Broken(errno);
  return ntohs(own.sin6_port);
}

std::size_t Socket::send(std::span<iovec> parts) const {
  const msghdr message = message_of(parts);
  return moved(sendmsg(descriptor_, &message, MSG_NOSIGNAL));
}

std::size_t Socket::receive(std::span<iovec> parts) const {
  msghdr message = message_of(parts);
  return received(recvmsg(descriptor_, &message, 0));
}

std::size_t Socket::send(const void* data, std::size_t bytes) const {
  return moved(::send(descriptor_, data, bytes, MSG_NOSIGNAL));
}

std::size_t Socket::receive(void* data, std::size_t bytes) const {
  return received(recv(descriptor_, data, bytes, 0));
}

bool Socket::is_all_acknowledged() const {
  int bytes = 0;
  return ioctl(descriptor_, SIOCOUTQ, &bytes) != 0 || bytes == 0;
}

void Socket::acknowledge_now() const { set(IPPROTO_TCP, TCP_QUICKACK, 1); }

Epoll::Epoll() : descriptor_(epoll_create1(EPOLL_CLOEXEC)) {
  if (descriptor_ < 0) throw Error("cannot create an epoll: " + text_of(errno));
}

Epoll::~Epoll() { close(descriptor_); }

void Epoll::watch(int descriptor, std::uint32_t events, int tag) const {
  epoll_event event{events, {}};
  event.data.fd = tag;
  if (epoll_ctl(descriptor_, EPOLL_CTL_MOD, descriptor, &event) &&
      epoll_ctl(descriptor_, EPOLL_CTL_ADD, descriptor, &event))
    throw Error("cannot watch a socket: " + text_of(errno));
}

void Epoll::forget(int descriptor) const {
  epoll_ctl(descriptor_, EPOLL_CTL_DEL, descriptor, nullptr);
}

std::span<epoll_event> Epoll::wait(std::span<epoll_event> room, Clock::duration limit) const {
  using namespace std::chrono;
  const auto clamped = std::clamp<Clock::duration>(limit, 0s, 1h);
  const int count = epoll_wait(descriptor_, room.data(), int(room.size()),
                               int(ceil<milliseconds>(clamped).count()));
  return room.first(std::max(count, 0));
}

}  // namespace rondel::tcp
