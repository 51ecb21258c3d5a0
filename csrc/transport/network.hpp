// A network carries messages between ranks that share no memory. There are two: MPI and TCP.
//
// The bootstrap (src/rondel/_bootstrap) makes a network for each process set, one for all pairs of
// ranks, and one for the watchdog. Messages of different networks never mix. No call blocks, and
// one thread uses a network at a time.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "device/device.hpp"
#include "transport/doorbell.hpp"
#include "transport/transport.hpp"
#include "transport/vendor.hpp"

namespace rondel {

struct LinkSetup {
  Device& cpu;
  std::uint64_t& bytes_sent;
  // A receive with more room than this gets a message that fills it. A smaller one may get less.
  std::size_t most_loose_bytes;
};

class Network {
 public:
  virtual ~Network() = default;

  // The engine's part. Ranks are numbered as in the bootstrap that made the network.
  virtual std::unique_ptr<Link> link(int peer, const LinkSetup& setup) = 0;
  // Returns whether the network will ring when a link that listens has news, or a rank is lost.
  // Otherwise the engine has to poll the network, and to poke it.
  virtual bool ring_on_news(std::weak_ptr<Doorbell>) { return false; }
  // Lets the network push out what it has queued, given this rank.
  virtual void poke(int) {}
  // Throws if a rank of the world is known to be lost. Under MPI, the launcher sees to that.
  virtual void check() const {}
  virtual bool is_lost(int) const { return false; }
  // Returns the network's own collectives, or null if it has none.
  virtual Vendor* vendor() { return nullptr; }

  // The watchdog's part: whole messages, from any sender. A buffer is in use until `test` has
  // returned true for its request.
  using Request = std::uintptr_t;
  virtual Request send(int peer, std::span<const std::byte> message) = 0;
  // Starts to receive a message, if one has come.
  virtual std::optional<Request> receive_any(std::span<std::byte> buffer) = 0;
  virtual bool test(Request request) = 0;
};

}  // namespace rondel
