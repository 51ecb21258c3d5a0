// Links within a host. The sender copies a chunk into a cell, which is small enough to stay in
// cache, and the receiver adds straight out of it. Each direction has a channel of notes on cells.
// Data that lies in a window needs no cell: its note says where it is.
#pragma once

#include <atomic>

#include "device/device.hpp"
#include "transport/cells.hpp"
#include "transport/doorbell.hpp"
#include "transport/transport.hpp"
#include "transport/windows.hpp"

namespace rondel {

class ShmLink final : public Link {
 public:
  // The memory that the channels between all pairs of `ranks` need, in whole pages.
  static std::size_t memory_bytes(int ranks);

  struct Ends {
    int own, peer, ranks;  // local ranks, and their number
  };
  ShmLink(std::byte* memory, Cells& cells, const Windows& windows, Ends ends,
          Doorbell& peer_doorbell, Device& cpu, std::uint64_t& bytes_sent);

  bool start_send(Range data) override;
  bool finish_send() override { return true; }  // the cell holds a copy
  bool can_lend(Range data) const override;
  std::uint64_t lend(Range data) override;
  bool is_returned(std::uint64_t ticket) override;
  bool start_receive(std::size_t, std::byte*) override { return true; }
  std::byte* arrived() override;
  void finish_receive() override;

 private:
  struct Note;
  struct Channel;
  bool has_room();
  void publish(Note& note, Cells::Number cell, std::size_t bytes);

  Channel& out_;
  Channel& in_;
  Cells& cells_;
  const Windows& windows_;
  const Cells::Number far_cells_;  // the first of them, on a link to another memory node
  Doorbell& peer_doorbell_;
  Device& cpu_;
  std::uint64_t& bytes_sent_;
  std::uint64_t sent_ = 0, known_read_ = 0, received_ = 0, last_with_cell_ = 0;
};

}  // namespace rondel
