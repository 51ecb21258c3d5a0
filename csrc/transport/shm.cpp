#include "transport/shm.hpp"

namespace rondel {
namespace {

constexpr std::uint64_t kNotes = Cells::kPerLink;
constexpr Cells::Number kNoCell = ~Cells::Number(0);

}  // namespace

// Each has two cache lines, since processors fetch them in pairs.
struct alignas(128) ShmLink::Note {
  std::atomic<std::uint64_t> number;  // of its message, from 1
  Cells::Number cell;
  // A tiny message needs no cell, and so costs one miss, not two.
  alignas(16) std::byte tiny[48];
};

struct ShmLink::Channel {
  std::atomic<std::uint64_t> read;  // messages that the receiver is done with
  Cells::Number returned[kNotes];   // for each of the last of those
  Note notes[kNotes];
};

std::size_t ShmLink::memory_bytes(int ranks) {
  constexpr std::size_t kPage = 4096;
  return (std::size_t(ranks) * ranks * sizeof(Channel) + kPage - 1) / kPage * kPage;
}

ShmLink::ShmLink(std::byte* memory, Cells& cells, Ends ends, Doorbell& peer_doorbell, Device& cpu,
                 std::uint64_t& bytes_sent)
    : out_(reinterpret_cast<Channel*>(memory)[ends.own * ends.ranks + ends.peer]),
      in_(reinterpret_cast<Channel*>(memory)[ends.peer * ends.ranks + ends.own]),
      cells_(cells),
      peer_doorbell_(peer_doorbell),
      cpu_(cpu),
      bytes_sent_(bytes_sent) {}

bool ShmLink::has_room() {
  if (sent_ - known_read_ < kNotes) return true;
  const std::uint64_t read =
      out_.read.load(std::memory_order_acquire);  // pairs with finish_receive
  for (; known_read_ < read; ++known_read_) {
    const Cells::Number cell = out_.returned[known_read_ % kNotes];
    if (cell != kNoCell) cells_.put_back(cell);
  }
  return sent_ - known_read_ < kNotes;
}

bool ShmLink::start_send(Range data) {
  if (!has_room()) return false;
  Note& note = out_.notes[sent_ % kNotes];
  const Cells::Number cell = data.bytes() <= sizeof(note.tiny) ? kNoCell : cells_.take();
  cpu_.copy({cell == kNoCell ? note.tiny : cells_.data(cell), data.bytes()}, data);
  note.cell = cell;
  note.number.store(++sent_, std::memory_order_release);  // pairs with arrived
  peer_doorbell_.ring();
  bytes_sent_ += data.bytes();
  return true;
}

std::byte* ShmLink::arrived() {
  Note& note = in_.notes[received_ % kNotes];
  // Pairs with start_send.
  if (note.number.load(std::memory_order_acquire) != received_ + 1) return nullptr;
  return note.cell == kNoCell ? note.tiny : cells_.data(note.cell);
}

void ShmLink::finish_receive() {
  const Cells::Number cell = in_.notes[received_ % kNotes].cell;
  in_.returned[received_ % kNotes] = cell == kNoCell ? kNoCell : cells_.trade(cell);
  in_.read.store(++received_, std::memory_order_release);  // pairs with has_room
  peer_doorbell_.ring();
}

}  // namespace rondel
