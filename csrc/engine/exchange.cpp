#include "engine/exchange.hpp"

#include "algorithms/algorithms.hpp"
#include "device/error.hpp"
#include "transport/host.hpp"

namespace rondel {

Exchange::Exchange(const Topology& topology, Transport& transport, Device& cpu,
                   std::uint64_t& opened)
    : transport_(transport),
      cpu_(cpu),
      opened_(opened),
      steps_(kDoubling.schedule(topology, 0).steps),
      capacity_(exchange_capacity(topology)),
      message_(cpu.allocate(capacity_)) {}

bool Exchange::fits(std::size_t words, std::size_t payload_bytes) const {
  return payload_offset(words) + payload_bytes <= capacity_;
}

void Exchange::open(std::uint64_t signature, std::size_t words, std::size_t payload_bytes,
                    Combination combination) {
  if (!fits(words, payload_bytes)) throw Error("too much rides on a signature");
  ++opened_;
  header() = {signature, false};
  words_ = words;
  payload_bytes_ = payload_bytes;
  combination_ = combination;
  next_ = 0;
  std::fill(message_.get() + sizeof(Header), message_.get() + payload_offset(words), std::byte());
}

std::span<std::uint64_t> Exchange::words() const {
  return {reinterpret_cast<std::uint64_t*>(message_.get() + sizeof(Header)), words_};
}

Progress Exchange::advance() {
  Progress progress = Progress::None;
  for (; next_ < steps_.size(); ++next_, progress = Progress::Some) {
    const Step& step = steps_[next_];
    Link& link = transport_.link(step.peer);
    if (step.action == Action::Send) {
      const std::size_t bytes = agreed() ? payload_offset(words_) + payload_bytes_ : sizeof(Header);
      if (!link.start_send({message_.get(), bytes})) return progress;
      sending_ = &link;
      continue;
    }
    receiving_ = receiving_ || link.start_receive(capacity_, nullptr);
    std::byte* theirs = receiving_ && last_send_is_over() ? link.arrived() : nullptr;
    if (!theirs) return progress;
    take(step, theirs);
    link.finish_receive();
    receiving_ = false;
  }
  return last_send_is_over() ? Progress::Done : progress;
}

bool Exchange::last_send_is_over() {
  if (sending_ && sending_->finish_send()) sending_ = nullptr;
  return !sending_;
}

void Exchange::take(const Step& step, std::byte* theirs) {
  const Header& other = *reinterpret_cast<Header*>(theirs);
  header().mismatch |= other.mismatch || other.signature != header().signature;
  if (!agreed()) return;  // their message may have any length, so read no further

  const auto* their_word = reinterpret_cast<std::uint64_t*>(theirs + sizeof(Header));
  for (std::uint64_t& word : words()) word |= *their_word++;
  const Range incoming(theirs + payload_offset(words_), payload_bytes_);
  if (step.action == Action::Reduce) {
    cpu_.run(combination_.kernel(step), payload(), payload(), incoming);
  } else {
    cpu_.copy(payload(), incoming);
  }
}

}  // namespace rondel
