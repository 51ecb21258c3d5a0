#include "transport/shm.hpp"

namespace rondel {
namespace {

constexpr std::uint64_t kSlots = 4;
constexpr std::size_t kHeader = 128;  // two cache lines, since processors fetch them in pairs

std::size_t channel_bytes(std::size_t slot_bytes) {
  return kHeader + kSlots * (kHeader + slot_bytes);
}

}  // namespace

struct ShmLink::Channel {
  std::atomic<std::uint64_t> read;  // messages that the receiver is done with; the slots follow
};

struct ShmLink::Slot {
  std::atomic<std::uint64_t> number;  // of the message that it holds, from 1
  std::uint64_t bytes;

  // A tiny message shares the cache line of its number, and so costs one miss, not two.
  std::byte* data() {
    return reinterpret_cast<std::byte*>(this) +
           (sizeof(Slot) + bytes <= 64 ? sizeof(Slot) : kHeader);
  }
};

std::size_t ShmLink::memory_bytes(int ranks, std::size_t slot_bytes) {
  return std::size_t(ranks) * ranks * channel_bytes(slot_bytes);
}

ShmLink::ShmLink(std::byte* memory, std::size_t slot_bytes, Ends ends, Bell& peer_bell, Device& cpu,
                 std::uint64_t& bytes_sent)
    : slot_bytes_(slot_bytes),
      out_(*reinterpret_cast<Channel*>(memory + (ends.own * ends.ranks + ends.peer) *
                                                    channel_bytes(slot_bytes))),
      in_(*reinterpret_cast<Channel*>(memory + (ends.peer * ends.ranks + ends.own) *
                                                   channel_bytes(slot_bytes))),
      peer_bell_(peer_bell),
      cpu_(cpu),
      bytes_sent_(bytes_sent) {}

ShmLink::Slot& ShmLink::slot(Channel& channel, std::uint64_t message) const {
  std::byte* first = reinterpret_cast<std::byte*>(&channel) + kHeader;
  return *reinterpret_cast<Slot*>(first + message % kSlots * (kHeader + slot_bytes_));
}

bool ShmLink::start_send(Range data) {
  if (sent_ - known_read_ == kSlots) {
    known_read_ = out_.read.load(std::memory_order_acquire);  // pairs with finish_receive
    if (sent_ - known_read_ == kSlots) return false;
  }
  Slot& free = slot(out_, sent_);
  free.bytes = data.bytes();
  cpu_.copy({free.data(), data.bytes()}, data);
  free.number.store(++sent_, std::memory_order_release);  // pairs with arrived
  peer_bell_.ring();
  bytes_sent_ += data.bytes();
  return true;
}

std::byte* ShmLink::arrived() {
  Slot& next = slot(in_, received_);
  // Pairs with start_send.
  return next.number.load(std::memory_order_acquire) == received_ + 1 ? next.data() : nullptr;
}

void ShmLink::finish_receive() {
  in_.read.store(++received_, std::memory_order_release);  // pairs with start_send
  peer_bell_.ring();
}

}  // namespace rondel
