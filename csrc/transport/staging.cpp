#include "transport/staging.hpp"

#include <bit>
#include <cstring>

namespace rondel {

// Slots grow to the largest chunk so far, so a link that carries little pins little.
StagedLink::Slot* StagedLink::open(Lane& lane, std::size_t bytes) {
  if (lane.opened - lane.retired == kSlots) return nullptr;
  if (bytes > lane.largest) {
    lane.largest = std::bit_ceil(bytes);
    for (auto chunk = lane.opened; chunk < lane.retired + kSlots; ++chunk) grow(lane, chunk);
  }
  Slot& slot = grow(lane, lane.opened++);
  slot.bytes = bytes;
  slot.started = slot.finished = 0;
  return &slot;
}

StagedLink::Slot& StagedLink::grow(Lane& lane, std::uint64_t chunk) {
  Slot& slot = lane.slot(chunk);
  if (slot.capacity == lane.largest) return slot;
  slot.memory = gpu_.allocate_pinned(slot.capacity = lane.largest);
  slot.released = gpu_.mark(gpu_.stream());  // queued work may still be using the memory
  return slot;
}

bool StagedLink::start_send(Range data) {
  Slot* const slot = open(out_, data.bytes());
  if (!slot) return false;
  gpu_.copy({slot->memory.get(), slot->bytes}, data);
  slot->released = gpu_.mark(gpu_.stream());
  return true;
}

bool StagedLink::finish_send() {
  if (out_.retired == out_.finished) return false;
  ++out_.retired;
  return true;
}

bool StagedLink::start_receive(std::size_t bytes, std::byte*) { return open(in_, bytes); }

std::byte* StagedLink::arrived() {
  return in_.retired < in_.finished ? in_.slot(in_.retired).memory.get() : nullptr;
}

void StagedLink::finish_receive() { in_.slot(in_.retired++).released = gpu_.mark(gpu_.stream()); }

template <class Start, class Finish>
bool StagedLink::move_parts(Lane& lane, Start start, Finish finish) {
  bool moved = false;
  // Tries the slot's parts from `done` up to `end`, and returns whether all of its parts are done.
  const auto each_part = [&](Slot& slot, std::size_t& done, std::size_t end, auto attempt) {
    while (done < end) {
      const Piece part(slot.memory.get() + done, std::min(part_bytes_, end - done));
      if (!attempt(part)) break;
      done += part.size();
      moved = true;
    }
    return done == slot.bytes;
  };
  for (; lane.started < lane.opened; ++lane.started) {
    Slot& slot = lane.slot(lane.started);
    if (slot.released && !gpu_.has_reached(slot.released)) break;
    slot.released = nullptr;
    if (!each_part(slot, slot.started, slot.bytes, start)) break;
  }
  for (; lane.finished < lane.opened; ++lane.finished) {
    Slot& slot = lane.slot(lane.finished);
    if (!each_part(slot, slot.finished, slot.started, finish)) break;
  }
  return moved;
}

bool StagedLink::move_parts() {
  const bool sent = move_parts(
      out_, [&](Piece part) { return host_.start_send({part.data(), part.size()}); },
      [&](Piece) { return host_.finish_send(); });
  const bool received = move_parts(
      in_, [&](Piece part) { return host_.start_receive(part.size(), part.data()); },
      [&](Piece part) {
        const std::byte* message = host_.arrived();
        if (!message) return false;
        if (message != part.data()) std::memcpy(part.data(), message, part.size());
        host_.finish_receive();
        return true;
      });
  return sent || received;
}

Link& Staging::link(int peer) {
  return links_.try_emplace(peer, host_.link(peer), host_.pace().chunk_bytes, gpu_).first->second;
}

bool Staging::flush() {
  bool moved = false;
  for (auto& [peer, link] : links_) moved |= link.move_parts();
  return moved;
}

void Staging::start(std::span<const Call> calls) {
  const Call& call = call_ = calls.front();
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
    host_.vendor().start({&on_host, 1});
  }
  if (!host_.vendor().finished()) return false;
  const std::size_t bytes = call_.count * size_of(call_.dtype);
  gpu_.copy({call_.output, bytes}, {pinned_.get(), bytes});
  return true;
}

}  // namespace rondel
