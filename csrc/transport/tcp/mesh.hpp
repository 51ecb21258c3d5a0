// One process's TCP connections to the other ranks of its job. Each is made at its first use.
//
// A control connection carries small tagged messages, which the mesh's thread reads as they come.
// A data connection belongs to a link (link.hpp), which the engine's threads read and write
// themselves. While those sleep, the mesh's thread watches the link's sockets in epoll.
//
// The ranks meet along a tree, so their control connections span the job. Whoever sees one end
// tells its neighbours, and they theirs. So all ranks learn of a death, even those that reach the
// dead rank only through shared memory. An abort spreads in the same way.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <tuple>

#include "transport/doorbell.hpp"
#include "transport/tcp/frame.hpp"
#include "transport/tcp/switchboard.hpp"

namespace rondel::tcp {

// Any thread may call any method.
class Mesh {
 public:
  static constexpr int kAnyone = -1;
  struct Message {
    int sender;
    std::string body;
  };

  // The mesh lives until `close`, or else as long as the process, so that peers see its
  // connections end only when the process has.
  static std::shared_ptr<Mesh> open(std::string secret, int rank, int ranks, Socket listener);
  void close();

  int rank() const { return rank_; }
  void introduce(int peer, std::string hostname, Endpoint endpoint);

  // Messages with one sender, channel and tag keep their order. One to a lost rank is dropped.
  void post(int peer, std::uint64_t channel, int tag, std::string_view body);
  // Waits for at most `limit`. If no message can come from the peer any more, the peer is lost.
  std::optional<Message> take(int peer, std::uint64_t channel, int tag, Clock::duration limit);
  // Waits until the peers' hosts have all that was posted, for at most `limit`.
  void flush(Clock::duration limit);

  // Throws if one of these ranks is lost. The error calls that rank by its place among them.
  void check(std::span<const int> ranks) const;
  bool is_lost(int peer) const;
  // A rank that rests may exit. It is lost only if another rank then turns out to need it.
  void rest(bool is_resting);
  // Makes the other ranks exit with this status, unless they rest.
  void abort(int status);

  // The rest is for links. Both ends ask for a flow until they get it, and the higher rank dials.
  Socket flow(int peer, std::uint64_t channel, std::uint32_t number);
  // Rings the doorbells once, when one of these events has come.
  void listen(const Socket& flow, std::uint32_t events) const;
  void add_doorbell(std::weak_ptr<Doorbell> doorbell);
  // A flow has ended. The peer is lost, unless word of an earlier cause comes in a moment.
  void suspect(int peer, const Broken& broken);

 private:
  struct Connection {
    Socket socket;
    int peer;
    FrameParser parser;
  };
  struct Peer {
    std::string hostname;
    Endpoint endpoint;
    // Two ranks may dial each other at once. Each then reads both connections, and writes on one.
    int connections = 0;
    Connection* route = nullptr;
    std::deque<std::string> outbox;
    std::size_t written = 0;  // of the oldest frame there
    bool is_dialled = false, is_blocked = false, is_resting = false, is_lost = false;
    std::string ending;  // how its last connection has ended
  };
  struct Loss {
    int rank;
    std::string how;
  };
  struct Later {  // what happens at a time, if it has one
    Clock::time_point time = Clock::time_point::max();
    Frame frame{};
  };

  static constexpr std::size_t kScratchBytes = 256 << 10;

  Mesh(std::string secret, int rank, int ranks, Socket listener);

  // All of these run under the lock.
  void serve(std::span<const epoll_event> events);
  void adopt(Switchboard::Outcome outcome);
  void read(int descriptor);
  void handle(Frame frame, Connection& connection);
  void end(int peer, std::string how);
  void lose(int rank, const std::string& how);
  void lose_soon(int rank, const std::string& how);
  void connect(int peer);
  void send(int peer, std::string frame);
  void write(Peer& peer);
  void spread(const std::string& frame);
  void ring();
  void wake() const;
  [[noreturn]] void obey_abort() const;
  std::string name(int peer, int as_rank) const;

  const int rank_, ranks_;
  const Epoll epoll_;
  const int alarm_;                       // an eventfd that wakes the thread
  std::atomic<bool> has_losses_ = false;  // spares `check` the lock, which orders the rest

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  std::unique_ptr<Switchboard> switchboard_;  // until the mesh is closed
  std::map<int, Peer> peers_;
  std::map<int, Connection> connections_;  // by descriptor
  std::map<std::tuple<std::uint64_t, int, int>, std::deque<std::string>> inbox_;
  std::map<std::tuple<int, std::uint64_t, std::uint32_t>, Socket> flows_;
  std::vector<std::weak_ptr<Doorbell>> doorbells_;
  std::vector<Loss> losses_;
  Later suspicion_, abort_;
  bool is_resting_ = false, has_spread_abort_ = false;
  const std::unique_ptr<char[]> scratch_ = std::make_unique_for_overwrite<char[]>(kScratchBytes);
  std::thread thread_;
};

}  // namespace rondel::tcp
