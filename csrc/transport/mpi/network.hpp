// The network over MPI's point-to-point calls. A contiguous chunk goes from and to the tensor
// itself; any other passes through a staging buffer. Chunks are far below MPI's limit of 2^31
// bytes.
#pragma once

#include <array>

#include "transport/mpi/vendor.hpp"
#include "transport/network.hpp"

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

// One MPI communicator.
class MpiNetwork final : public Network {
 public:
  MpiNetwork(std::shared_ptr<MpiLibrary> mpi, MpiLibrary::Handle comm, int any_source)
      : mpi_(std::move(mpi)), comm_(comm), any_source_(any_source), vendor_(*mpi_, comm) {}

  std::unique_ptr<Link> link(int peer, const LinkSetup& setup) override {
    return std::make_unique<MpiLink>(*mpi_, comm_, peer, setup.cpu, setup.bytes_sent);
  }
  void poke(int own) override { mpi_->poke(comm_, own); }
  Vendor* vendor() override { return &vendor_; }

  Request send(int peer, std::span<const std::byte> message) override {
    return mpi_->send(comm_, peer, message.data(), message.size());
  }
  std::optional<Request> receive_any(std::span<std::byte> buffer) override {
    return mpi_->claim(comm_, any_source_, buffer.data(), buffer.size());
  }
  bool test(Request request) override { return mpi_->test(request); }

 private:
  const std::shared_ptr<MpiLibrary> mpi_;
  const MpiLibrary::Handle comm_;
  const int any_source_;
  MpiVendor vendor_;
};

}  // namespace rondel
