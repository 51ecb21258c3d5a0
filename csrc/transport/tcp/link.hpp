// A link over TCP has sockets of its own, so its messages need no tags, and none comes unasked.
// Each is a length, padding, and then the bytes, which go from and to the tensor itself. The
// padding fills whole cache lines, since the kernel's copies are a sixth slower at odd addresses.
//
// Small messages take the first flow. Large ones take all flows in turn, since clouds cap the rate
// of each, and one flow uses only one of a network's paths and one of a card's queues.
#pragma once

#include <array>

#include "transport/network.hpp"
#include "transport/tcp/mesh.hpp"

namespace rondel::tcp {

class TcpLink final : public Link {
 public:
  TcpLink(std::shared_ptr<Mesh> mesh, int peer, std::uint64_t channel, int flows,
          const LinkSetup& setup);

  bool start_send(Range data) override;
  bool finish_send() override;
  bool start_receive(std::size_t bytes, std::byte* landing) override;
  std::byte* arrived() override;
  void finish_receive() override;
  bool listen() override;

 private:
  using Length = std::uint64_t;

  struct Staging {
    Memory memory;
    std::size_t bytes = 0;
  };

  struct Message {
    std::uint32_t flow = 0;
    std::array<Length, 9> header{};  // the length, and zeros
    std::size_t header_bytes = 0;    // which a small receive learns only from the length
    std::size_t header_moved = 0;
    Range rest;  // the bytes, or the room, that has yet to move
    std::byte* landing = nullptr;
    Staging staging;

    bool has_length() const { return header_moved >= sizeof(Length); }
    bool has_header() const { return header_moved == header_bytes; }
    bool is_done() const { return has_header() && rest.bytes() == 0; }
    iovec rest_of_header() {
      return {reinterpret_cast<char*>(header.data()) + header_moved, header_bytes - header_moved};
    }
    void advance(std::size_t bytes);
  };

  struct Queue {
    std::array<Message, 16> messages;
    std::uint64_t started = 0, finished = 0, large = 0;

    bool full() const { return started - finished == messages.size(); }
    Message& at(std::uint64_t number) { return messages[number % messages.size()]; }
    Message* next_on(std::uint32_t flow);
  };

  struct Flow {
    Socket socket;
    // A small message's length is unknown, so one read may take some of the next with it.
    std::vector<std::byte> ahead;
    std::span<std::byte> unread;
  };

  Message& open(Queue& queue, Range rest);
  // These return whether any byte has moved.
  bool move(Queue& queue, std::uint32_t flow);
  bool write(Message& message, Flow& flow);
  bool read(Message& message, Flow& flow);
  void stage(Message& message);
  void land(Message& message, std::size_t bytes);

  const std::shared_ptr<Mesh> mesh_;
  const int peer_;
  const std::uint64_t channel_;
  const LinkSetup setup_;
  const std::size_t most_small_bytes_;
  std::vector<Flow> flows_;
  Queue sends_, receives_;
  std::vector<Staging> spare_;  // the last to be used comes first, since it is still in cache
  bool is_broken_ = false;      // The mesh then says which rank is lost.
};

}  // namespace rondel::tcp
