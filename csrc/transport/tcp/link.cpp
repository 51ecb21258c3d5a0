#include "transport/tcp/link.hpp"

namespace rondel::tcp {
namespace {

constexpr std::size_t kMostSmallBytes = 16 << 10, kMostPieces = 64;

std::size_t header_bytes_for(std::size_t length) {
  constexpr std::size_t kCacheLine = 64, kLength = sizeof(std::uint64_t);
  return kLength + (0 - kLength - length) % kCacheLine;
}

}  // namespace

TcpLink::TcpLink(std::shared_ptr<Mesh> mesh, int peer, std::uint64_t channel, int flows,
                 const LinkSetup& setup)
    : mesh_(std::move(mesh)),
      peer_(peer),
      channel_(channel),
      setup_(setup),
      most_small_bytes_(std::max(kMostSmallBytes, setup.most_loose_bytes)),
      flows_(flows) {}

void TcpLink::Message::advance(std::size_t bytes) {
  const std::size_t of_header = std::min(bytes, header_bytes - header_moved);
  header_moved += of_header;
  for (bytes -= of_header; bytes > 0;) {
    const std::size_t part = std::min(bytes, rest.head().size());
    rest.skip(part);
    bytes -= part;
  }
}

TcpLink::Message* TcpLink::Queue::next_on(std::uint32_t flow) {
  for (std::uint64_t number = finished; number < started; ++number) {
    if (at(number).flow == flow && !at(number).is_done()) return &at(number);
  }
  return nullptr;
}

// Both ends see the same large messages in the same order, so they pick the same flow.
TcpLink::Message& TcpLink::open(Queue& queue, Range rest) {
  Message& message = queue.at(queue.started++);
  message.flow = rest.bytes() > most_small_bytes_ ? queue.large++ % flows_.size() : 0;
  message.header[0] = rest.bytes();
  const bool is_loose = &queue == &receives_ && rest.bytes() <= most_small_bytes_;
  message.header_bytes = is_loose ? sizeof(Length) : header_bytes_for(rest.bytes());
  message.header_moved = 0;
  message.rest = rest;
  return message;
}

bool TcpLink::start_send(Range data) {
  if (sends_.full()) return false;
  setup_.bytes_sent += data.bytes();
  move(sends_, open(sends_, data).flow);
  return true;
}

bool TcpLink::finish_send() {
  const Message& oldest = sends_.at(sends_.finished);
  if (!oldest.is_done()) move(sends_, oldest.flow);
  if (!oldest.is_done()) return false;
  ++sends_.finished;
  return true;
}

bool TcpLink::start_receive(std::size_t bytes, std::byte* landing) {
  if (receives_.full()) return false;
  open(receives_, {landing, bytes}).landing = landing;
  return true;
}

std::byte* TcpLink::arrived() {
  const Message& oldest = receives_.at(receives_.finished);
  if (!oldest.is_done()) move(receives_, oldest.flow);
  return oldest.is_done() ? oldest.landing : nullptr;
}

void TcpLink::finish_receive() {
  Staging& staging = receives_.at(receives_.finished++).staging;
  if (staging.memory) spare_.push_back(std::exchange(staging, {}));
}

bool TcpLink::listen() {
  if (sends_.started == sends_.finished && receives_.started == receives_.finished) return false;
  bool has_moved = false;
  for (std::uint32_t flow = 0; flow < flows_.size(); ++flow)
    has_moved |= move(sends_, flow) | move(receives_, flow);
  if (has_moved || is_broken_) return has_moved;
  for (std::uint32_t flow = 0; flow < flows_.size(); ++flow) {
    const std::uint32_t events =
        (sends_.next_on(flow) ? +EPOLLOUT : 0) | (receives_.next_on(flow) ? +EPOLLIN : 0);
    if (events && flows_[flow].socket) mesh_->listen(flows_[flow].socket, events);
  }
  return false;
}

bool TcpLink::move(Queue& queue, std::uint32_t number) {
  Message* const message = is_broken_ ? nullptr : queue.next_on(number);
  if (!message) return false;
  Flow& flow = flows_[number];
  if (!flow.socket && !(flow.socket = mesh_->flow(peer_, channel_, number))) return false;
  try {
    return &queue == &sends_ ? write(*message, flow) : read(*message, flow);
  } catch (const Broken& broken) {
    is_broken_ = true;
    mesh_->suspect(peer_, broken);
    return false;
  }
}

bool TcpLink::write(Message& message, Flow& flow) {
  for (bool has_moved = false;; has_moved = true) {
    iovec parts[kMostPieces];
    parts[0] = message.rest_of_header();
    std::size_t count = 1, wanted = parts[0].iov_len;
    for (Range rest = message.rest; rest.bytes() > 0 && count < kMostPieces;) {
      const Piece piece = rest.head();
      parts[count++] = {piece.data(), piece.size()};
      wanted += piece.size();
      rest.skip(piece.size());
    }
    const std::size_t bytes = flow.socket.send(std::span(parts, count));
    message.advance(bytes);
    if (bytes < wanted || message.is_done()) return has_moved || bytes > 0;
  }
}

bool TcpLink::read(Message& message, Flow& flow) {
  if (!message.landing) stage(message);
  const bool is_small = !message.has_length() && message.rest.bytes() <= most_small_bytes_;
  if (flow.unread.empty() && is_small) {
    flow.ahead.resize(sizeof(message.header) + kMostSmallBytes);
    flow.unread = {flow.ahead.data(), flow.socket.receive(flow.ahead.data(), flow.ahead.size())};
    if (flow.unread.empty()) return false;
  }
  if (flow.unread.empty()) {
    iovec parts[]{message.rest_of_header(), {message.rest.head().data(), message.rest.bytes()}};
    const std::size_t bytes = flow.socket.receive(parts);
    land(message, bytes);
    return bytes > 0;
  }
  while (!flow.unread.empty() && !message.is_done()) {
    const iovec room = message.has_header()
                           ? iovec{message.rest.head().data(), message.rest.bytes()}
                           : message.rest_of_header();
    const std::size_t bytes = std::min(room.iov_len, flow.unread.size());
    std::memcpy(room.iov_base, flow.unread.data(), bytes);
    flow.unread = flow.unread.subspan(bytes);
    land(message, bytes);
  }
  return true;
}

// A message gets its buffer only when its turn has come, so that one buffer serves most messages.
void TcpLink::stage(Message& message) {
  const std::size_t bytes = message.rest.bytes();
  if (!spare_.empty()) {
    message.staging = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!message.staging.memory || message.staging.bytes < bytes)
    message.staging = {setup_.cpu.allocate(bytes), bytes};
  message.landing = message.staging.memory.get();
  message.rest = {message.landing, bytes};
}

// The length comes from the peer, so it must fit the room before any byte is counted against it.
void TcpLink::land(Message& message, std::size_t bytes) {
  const std::size_t room = message.rest.bytes();
  if (!message.has_length() && message.header_moved + bytes >= sizeof(Length)) {
    const Length length = message.header[0];
    if (room > most_small_bytes_ ? length != room : length > room)
      throw Broken("A message has the wrong length", EPROTO);
    message.header_bytes = header_bytes_for(length);
    message.rest = {message.landing, length};
  }
  message.advance(bytes);
}

}  // namespace rondel::tcp
