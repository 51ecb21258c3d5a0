#include "watchdog/control_message.hpp"

#include <algorithm>

#include "engine/wire.hpp"

namespace rondel {

std::vector<std::byte> ControlMessage::encode() const {
  Writer put;
  put(topic);
  put(sender);
  put(flag);
  put(cause);
  put(text.substr(0, kMostBytes / 2));
  put(status.is_known);
  put(status.is_stuck);
  put(status.knows_gpu);
  put(status.queues.size());
  for (const Status::Queue& queue : status.queues) {
    put(queue.group);
    put(queue.sequence);
    put(queue.ranks);
    put(queue.keys);
    put(queue.has_joined);
    put(queue.has_left);
    put(queue.stage);
    put(queue.waits.size());
    for (const Status::Wait& wait : queue.waits) {
      put(wait.call);
      put(wait.seconds);
      put(wait.blocks);
      put(wait.is_running);
      put(wait.limit);
    }
  }
  if (put.bytes.size() <= kMostBytes) return std::move(put.bytes);
  return ControlMessage{topic, sender, flag, cause, text}.encode();
}

ControlMessage ControlMessage::decode(std::span<const std::byte> bytes, int ranks) {
  const auto is_rank = [&](int rank) { return 0 <= rank && rank < ranks; };
  Reader in{bytes};
  ControlMessage message{in.get<Topic>(), in.get<int>(), in.get<bool>(), in.get<Cause>(),
                         in.get<std::string>()};
  in.require(unsigned(message.topic) <= unsigned(Topic::Summons) && is_rank(message.sender) &&
             unsigned(message.cause) <= unsigned(Cause::Stall));
  message.status = {in.get<bool>(), in.get<bool>(), {}, in.get<bool>()};
  for (std::size_t queues = in.count(); queues > 0; --queues) {
    Status::Queue queue{in.get<std::uint64_t>(),
                        in.get<std::uint64_t>(),
                        in.get<std::vector<int>>(),
                        in.get<std::vector<std::uint64_t>>(),
                        in.get<bool>(),
                        in.get<bool>(),
                        {},
                        in.get<Status::Stage>()};
    in.require(std::ranges::all_of(queue.ranks, is_rank) &&
               unsigned(queue.stage) <= unsigned(Status::Stage::Replay));
    for (std::size_t waits = in.count(); waits > 0; --waits) {
      queue.waits.push_back(
          {in.call(), in.get<double>(), in.get<bool>(), in.get<bool>(), in.get<double>()});
    }
    message.status.queues.push_back(std::move(queue));
  }
  return message;
}

}  // namespace rondel
