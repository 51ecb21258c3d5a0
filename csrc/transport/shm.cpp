#include "transport/shm.hpp"

#include <cstring>

namespace rondel {
namespace {

constexpr std::uint64_t kNotes = Cells::kPerLink;
constexpr Cells::Number kNoCell = ~Cells::Number(0), kLent = kNoCell - 1;
// A smaller message is copied sooner than its loan could come back.
constexpr std::size_t kLeastLoanBytes = 4 << 10;

struct Loan {
  std::uint64_t window, offset;
};

}  // namespace

// Each has two cache lines, since processors fetch them in pairs.
struct alignas(128) ShmLink::Note {
  std::atomic<std::uint64_t> number;  // of its message, from 1
  Cells::Number cell;
  std::uint32_t read;  // the low bits of the sender's count for the other direction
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

ShmLink::ShmLink(std::byte* memory, Cells& cells, const Windows& windows, Ends ends,
                 Doorbell& peer_doorbell, Device& cpu, std::uint64_t& bytes_sent)
    : out_(reinterpret_cast<Channel*>(memory)[ends.own * ends.ranks + ends.peer]),
      in_(reinterpret_cast<Channel*>(memory)[ends.peer * ends.ranks + ends.own]),
      cells_(cells),
      windows_(windows),
      far_cells_(cells.is_far(ends.peer) ? cells.first_for(ends.peer) : kNoCell),
      peer_doorbell_(peer_doorbell),
      cpu_(cpu),
      bytes_sent_(bytes_sent) {
  if (far_cells_ != kNoCell) cells.place_near(ends.peer);
}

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
  const Cells::Number cell = data.bytes() <= sizeof(note.tiny) ? kNoCell
                             : far_cells_ == kNoCell           ? cells_.take()
                                                               : far_cells_ + sent_ % kNotes;
  cpu_.copy({cell == kNoCell ? note.tiny : cells_.data(cell), data.bytes()}, data);
  publish(note, cell, data.bytes());
  return true;
}

void ShmLink::publish(Note& note, Cells::Number cell, std::size_t bytes) {
  note.cell = cell;
  note.read = std::uint32_t(received_);
  if (cell < kLent) last_with_cell_ = sent_ + 1;
  note.number.store(++sent_, std::memory_order_release);  // pairs with arrived
  peer_doorbell_.ring();
  bytes_sent_ += bytes;
}

bool ShmLink::can_lend(Range data) const {
  return data.bytes() >= kLeastLoanBytes && windows_.holding(data);
}

std::uint64_t ShmLink::lend(Range data) {
  if (!has_room()) return 0;
  Note& note = out_.notes[sent_ % kNotes];
  const Window& window = *windows_.holding(data);
  const Loan loan{window.id(), std::uint64_t(data.head().data() - window.data())};
  std::memcpy(note.tiny, &loan, sizeof(loan));
  publish(note, kLent, data.bytes());
  return sent_;
}

bool ShmLink::is_returned(std::uint64_t ticket) {
  return out_.read.load(std::memory_order_acquire) >= ticket;  // pairs with finish_receive
}

std::byte* ShmLink::arrived() {
  Note& note = in_.notes[received_ % kNotes];
  // Pairs with publish.
  if (note.number.load(std::memory_order_acquire) != received_ + 1) return nullptr;
  if (note.cell != kLent) return note.cell == kNoCell ? note.tiny : cells_.data(note.cell);
  Loan loan;
  std::memcpy(&loan, note.tiny, sizeof(loan));
  return windows_.by_id(loan.window).data() + loan.offset;
}

void ShmLink::finish_receive() {
  const Note& note = in_.notes[received_ % kNotes];
  // With no cell to get back, the note's count spares a look at the peer's cache line.
  const std::uint32_t news = note.read - std::uint32_t(known_read_);
  if (last_with_cell_ <= known_read_ && news <= kNotes) known_read_ += news;
  const Cells::Number cell = note.cell;
  const bool trades = cell < kLent && far_cells_ == kNoCell;
  in_.returned[received_ % kNotes] = trades ? cells_.trade(cell) : kNoCell;
  in_.read.store(++received_, std::memory_order_release);  // pairs with has_room
  peer_doorbell_.ring();
}

}  // namespace rondel
