// The exchange that opens every operation. It tells every rank whether all hold the same signature.
//
// It is recursive doubling whatever algorithm follows, since ranks that disagree on the size would
// also disagree on the algorithm. If they agree, two more things have come along: words, which are
// combined by OR, and a small payload, which is reduced. That is the whole of a small allreduce.
#pragma once

#include "algorithms/topology.hpp"
#include "engine/executor.hpp"

namespace rondel {

class Exchange final : public Activity {
 public:
  // In place of a signature: for a negotiation, and within an operation that ranks have agreed on.
  static constexpr std::uint64_t kNegotiation = 0, kAgreed = 1;

  Exchange(const Topology& topology, Transport& transport, Device& cpu, std::uint64_t& opened);

  bool fits(std::size_t words, std::size_t payload_bytes) const;
  // Fill in the words, which start as zeros, and the payload; then await the exchange.
  void open(std::uint64_t signature, std::size_t words = 0, std::size_t payload_bytes = 0,
            Combination combination = {});
  Progress advance() override;

  bool agreed() const { return !header().mismatch; }
  std::span<std::uint64_t> words() const;
  Range payload() const { return {message_.get() + payload_offset(words_), payload_bytes_}; }

 private:
  struct Header {
    std::uint64_t signature;
    std::uint64_t mismatch;  // once set, it spreads to every rank
  };

  static std::size_t payload_offset(std::size_t words) {
    return sizeof(Header) + (words + 1) / 2 * 16;
  }
  Header& header() const { return *reinterpret_cast<Header*>(message_.get()); }
  bool last_send_is_over();
  void take(const Step& step, std::byte* theirs);

  Transport& transport_;
  Device& cpu_;
  std::uint64_t& opened_;  // counts exchanges
  const std::vector<Step> steps_;
  const std::size_t capacity_;
  const Memory message_;

  std::size_t words_ = 0, payload_bytes_ = 0;
  Combination combination_;
  std::size_t next_ = 0;
  bool receiving_ = false;
  Link* sending_ = nullptr;
};

}  // namespace rondel
