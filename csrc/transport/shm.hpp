// Links within a host. Each direction is a channel of a few slots, small enough to stay in cache.
// The sender copies a chunk in, and the receiver adds straight out of it.
#pragma once

#include <atomic>

#include "device/device.hpp"
#include "transport/bell.hpp"
#include "transport/transport.hpp"

namespace rondel {

class ShmLink final : public Link {
 public:
  // The memory that the channels between all pairs of `ranks` need.
  static std::size_t memory_bytes(int ranks, std::size_t slot_bytes);

  struct Ends {
    int own, peer, ranks;  // local ranks, and their number
  };
  ShmLink(std::byte* memory, std::size_t slot_bytes, Ends ends, Bell& peer_bell, Device& cpu,
          std::uint64_t& bytes_sent);

  bool start_send(Range data) override;
  bool finish_send() override { return true; }  // the slot holds a copy
  bool start_receive(std::size_t, std::byte*) override { return true; }
  std::byte* arrived() override;
  void finish_receive() override;

 private:
  struct Channel;
  struct Slot;
  Slot& slot(Channel& channel, std::uint64_t message) const;

  std::size_t slot_bytes_;
  Channel& out_;
  Channel& in_;
  Bell& peer_bell_;
  Device& cpu_;
  std::uint64_t& bytes_sent_;
  std::uint64_t sent_ = 0, known_read_ = 0, received_ = 0;
};

}  // namespace rondel
