#include "transport/staging.hpp"

#include <cstring>

namespace rondel {

StagedLink::StagedLink(Link& host, Gpu& gpu, std::size_t slot_bytes)
    : host_(host), gpu_(gpu), memory_(gpu.allocate_pinned(2 * kSlots * slot_bytes)) {
  const Event earlier_use = gpu_.mark(gpu_.stream());
  for (int index = 0; index < kSlots; ++index) {
    out_[index].data = memory_.get() + index * slot_bytes;
    in_[index] = {memory_.get() + (kSlots + index) * slot_bytes, 0, earlier_use};
  }
}

bool StagedLink::is_released(Slot& slot) {
  if (slot.released && gpu_.has_reached(slot.released)) slot.released = nullptr;
  return !slot.released;
}

bool StagedLink::start_send(Range data) {
  if (packed_ - sent_ == kSlots) return false;
  Slot& slot = out_[packed_++ % kSlots];
  slot.bytes = data.bytes();
  gpu_.copy({slot.data, slot.bytes}, data);
  slot.released = gpu_.mark(gpu_.stream());
  return true;
}

void StagedLink::forward() {
  for (; forwarded_ < packed_; ++forwarded_) {
    Slot& slot = out_[forwarded_ % kSlots];
    if (!is_released(slot) || !host_.start_send({slot.data, slot.bytes})) return;
  }
}

bool StagedLink::finish_send() {
  if (sent_ == forwarded_ || !host_.finish_send()) return false;
  ++sent_;
  return true;
}

bool StagedLink::start_receive(std::size_t bytes, std::byte*) {
  Slot& slot = in_[posted_ % kSlots];
  if (posted_ - received_ == kSlots || !is_released(slot)) return false;
  if (!host_.start_receive(bytes, slot.data)) return false;
  slot.bytes = bytes;
  ++posted_;
  return true;
}

std::byte* StagedLink::arrived() {
  Slot& slot = in_[received_ % kSlots];
  if (!oldest_is_pinned_) {
    const std::byte* message = host_.arrived();
    if (!message) return nullptr;
    if (message != slot.data) std::memcpy(slot.data, message, slot.bytes);
    host_.finish_receive();
    oldest_is_pinned_ = true;
  }
  return slot.data;
}

void StagedLink::finish_receive() {
  in_[received_++ % kSlots].released = gpu_.mark(gpu_.stream());
  oldest_is_pinned_ = false;
}

Link& Staging::link(int peer) {
  return links_.try_emplace(peer, host_.link(peer), gpu_, pace().chunk_bytes).first->second;
}

void Staging::flush() {
  for (auto& [peer, link] : links_) link.forward();
}

void Staging::start(const Call& call) {
  call_ = call;
  const std::size_t bytes = call.count * size_of(call.dtype);
  if (!pinned_) pinned_ = gpu_.allocate_pinned(most_bytes());
  gpu_.copy({pinned_.get(), bytes}, {const_cast<std::byte*>(call.input), bytes});
  packed_ = gpu_.mark(gpu_.stream());
}

bool Staging::finished() {
  if (packed_) {
    if (!gpu_.has_reached(packed_)) return false;
    packed_ = nullptr;
    Call on_host = call_;
    on_host.input = on_host.output = pinned_.get();
    host_.vendor().start(on_host);
  }
  if (!host_.vendor().finished()) return false;
  const std::size_t bytes = call_.count * size_of(call_.dtype);
  gpu_.copy({call_.output, bytes}, {pinned_.get(), bytes});
  return true;
}

}  // namespace rondel
