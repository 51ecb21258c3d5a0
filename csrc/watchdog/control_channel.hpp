// The job-wide control channel, over MPI. Until `drain`, no call waits for another rank.
#pragma once

#include <list>

#include "transport/mpi_library.hpp"
#include "watchdog/control_message.hpp"

namespace rondel {

class ControlChannel {
 public:
  ControlChannel(std::shared_ptr<MpiLibrary> mpi, MpiLibrary::Handle comm, int any_source, int rank,
                 int ranks)
      : mpi_(std::move(mpi)), comm_(comm), any_source_(any_source), rank_(rank), sent_(ranks) {}

  // Only a job that has failed leaves requests behind. MPI may go on using their buffers.
  ~ControlChannel() {
    if (receiving_ || !sending_.empty()) new std::pair(std::move(inbox_), std::move(sending_));
  }

  void send(int rank, ControlMessage message) {
    message.sender = rank_;
    auto& [bytes, request] = sending_.emplace_back(message.encode(), 0);
    request = mpi_->send(comm_, rank, bytes.data(), bytes.size());
    ++sent_[rank];
  }

  std::optional<ControlMessage> receive() {
    if (!receiving_) receiving_ = mpi_->claim(comm_, any_source_, inbox_.data(), inbox_.size());
    if (!receiving_ || !mpi_->test(*receiving_)) return std::nullopt;
    receiving_.reset();
    ++received_;
    return ControlMessage::decode(inbox_, int(sent_.size()));
  }

  void retire_sends() {
    sending_.remove_if([&](const auto& send) { return mpi_->test(send.second); });
  }

  const std::vector<std::uint64_t>& sent() const { return sent_; }

  // Takes the last of all `messages` to this rank. Left over, they could reach a later
  // communicator.
  void drain(std::uint64_t messages) {
    while (received_ < messages) receive();
    while (!sending_.empty()) retire_sends();
  }

 private:
  const std::shared_ptr<MpiLibrary> mpi_;
  const MpiLibrary::Handle comm_;
  const int any_source_, rank_;
  std::vector<std::byte> inbox_ = std::vector<std::byte>(ControlMessage::kMostBytes);
  std::optional<MpiLibrary::Handle> receiving_;
  std::list<std::pair<std::vector<std::byte>, MpiLibrary::Handle>> sending_;
  std::vector<std::uint64_t> sent_;  // by rank
  std::uint64_t received_ = 0;
};

}  // namespace rondel
