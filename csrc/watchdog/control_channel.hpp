// Carries the messages between the watchdogs. Until `drain`, no call waits for another rank.
#pragma once

#include <list>

#include "transport/network.hpp"
#include "watchdog/control_message.hpp"

namespace rondel {

class ControlChannel {
 public:
  ControlChannel(std::shared_ptr<Network> network, int rank, int ranks)
      : network_(std::move(network)), rank_(rank), sent_(ranks) {}

  // Only a job that has failed leaves requests behind. The network may still use their buffers.
  ~ControlChannel() {
    if (receiving_ || !sending_.empty()) new std::pair(std::move(inbox_), std::move(sending_));
  }

  void send(int rank, ControlMessage message) {
    message.sender = rank_;
    auto& [bytes, request] = sending_.emplace_back(message.encode(), 0);
    request = network_->send(rank, bytes);
    ++sent_[rank];
  }

  std::optional<ControlMessage> receive() {
    if (!receiving_) receiving_ = network_->receive_any(inbox_);
    if (!receiving_ || !network_->test(*receiving_)) return std::nullopt;
    receiving_.reset();
    ++received_;
    return ControlMessage::decode(inbox_, int(sent_.size()));
  }

  void retire_sends() {
    sending_.remove_if([&](const auto& send) { return network_->test(send.second); });
  }

  bool is_lost(int rank) const { return network_->is_lost(rank); }
  const std::vector<std::uint64_t>& sent() const { return sent_; }

  // Receives until `messages` have come in all. One that was left over could reach a later network.
  void drain(std::uint64_t messages) {
    while (received_ < messages) {
      if (!receive()) network_->check();
    }
    while (!sending_.empty()) retire_sends();
  }

 private:
  const std::shared_ptr<Network> network_;
  const int rank_;
  std::vector<std::byte> inbox_ = std::vector<std::byte>(ControlMessage::kMostBytes);
  std::optional<Network::Request> receiving_;
  std::list<std::pair<std::vector<std::byte>, Network::Request>> sending_;
  std::vector<std::uint64_t> sent_;  // by rank
  std::uint64_t received_ = 0;
};

}  // namespace rondel
