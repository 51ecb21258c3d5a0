// Links over MPI point to point. A chunk that lies in one piece goes from and to the tensor itself;
// any other passes through a staging buffer. Chunks are far below MPI's limit of 2^31 bytes.
#pragma once

#include <array>

#include "device/device.hpp"
#include "transport/mpi_library.hpp"
#include "transport/transport.hpp"

namespace rondel {

class MpiLink final : public Link {
 public:
  MpiLink(MpiLibrary& mpi, MpiLibrary::Handle comm, int peer, Device& cpu,
          std::uint64_t& bytes_sent);
  ~MpiLink() override;

  bool start_send(Range data) override;
  bool finish_send() override;
  bool start_receive(std::size_t bytes, std::byte* landing) override;
  std::byte* arrived() override;
  void finish_receive() override;

 private:
  struct Message {
    MpiLibrary::Handle request = 0;
    bool active = false;
    std::byte* data = nullptr;
    Memory staging;
    std::size_t capacity = 0;
  };

  struct Queue {
    std::array<Message, 8> messages;
    std::uint64_t started = 0, finished = 0;

    bool full() const { return started - finished == messages.size(); }
    Message& push() { return messages[started++ % messages.size()]; }
    Message& front() { return messages[finished % messages.size()]; }
  };

  std::byte* stage(Message& message, std::size_t bytes);
  bool complete(Message& message);

  MpiLibrary& mpi_;
  MpiLibrary::Handle comm_;
  int peer_;
  Device& cpu_;
  std::uint64_t& bytes_sent_;
  Queue sends_, receives_;
};

}  // namespace rondel
