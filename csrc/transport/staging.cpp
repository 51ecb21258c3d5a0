#include "transport/staging.hpp"

#include <bit>
#include <cstring>

namespace rondel {

// Cells grow to the largest chunk so far, so a link that carries little pins little.
StagedLink::Cell* StagedLink::open(Lane& lane, std::size_t bytes) {
  if (lane.opened - lane.retired == kCells) return nullptr;
  if (bytes > lane.largest) {
    lane.largest = std::bit_ceil(bytes);
    for (auto chunk = lane.opened; chunk < lane.retired + kCells; ++chunk) grow(lane, chunk);
  }
  Cell& cell = grow(lane, lane.opened++);
  cell.bytes = bytes;
  cell.started = cell.finished = 0;
  return &cell;
}

StagedLink::Cell& StagedLink::grow(Lane& lane, std::uint64_t chunk) {
  Cell& cell = lane.cell(chunk);
  if (cell.capacity == lane.largest) return cell;
  cell.memory = gpu_.allocate_pinned(cell.capacity = lane.largest);
  cell.released = gpu_.mark(gpu_.stream());  // queued work may still be using the memory
  return cell;
}

bool StagedLink::start_send(Range data) {
  Cell* const cell = open(out_, data.bytes());
  if (!cell) return false;
  gpu_.copy({cell->memory.get(), cell->bytes}, data);
  cell->released = gpu_.mark(gpu_.stream());
  return true;
}

bool StagedLink::finish_send() {
  if (out_.retired == out_.finished) return false;
  ++out_.retired;
  return true;
}

bool StagedLink::start_receive(std::size_t bytes, std::byte*) { return open(in_, bytes); }

std::byte* StagedLink::arrived() {
  return in_.retired < in_.finished ? in_.cell(in_.retired).memory.get() : nullptr;
}

void StagedLink::finish_receive() { in_.cell(in_.retired++).released = gpu_.mark(gpu_.stream()); }

template <class Start, class Finish>
bool StagedLink::move_parts(Lane& lane, Start start, Finish finish) {
  bool moved = false;
  // Tries the cell's parts from `done` up to `end`, and returns whether all of its parts are done.
  const auto each_part = [&](Cell& cell, std::size_t& done, std::size_t end, auto attempt) {
    while (done < end) {
      const Piece part(cell.memory.get() + done, std::min(part_bytes_, end - done));
      if (!attempt(part)) break;
      done += part.size();
      moved = true;
    }
    return done == cell.bytes;
  };
  for (; lane.started < lane.opened; ++lane.started) {
    Cell& cell = lane.cell(lane.started);
    if (cell.released && !gpu_.has_reached(cell.released)) break;
    cell.released = nullptr;
    if (!each_part(cell, cell.started, cell.bytes, start)) break;
  }
  for (; lane.finished < lane.opened; ++lane.finished) {
    Cell& cell = lane.cell(lane.finished);
    if (!each_part(cell, cell.finished, cell.started, finish)) break;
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
