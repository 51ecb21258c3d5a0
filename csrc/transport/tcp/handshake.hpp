// Both ends of a new connection prove that they know the job's secret, which never travels.
//
//   acceptor  -- name of the protocol, nonce -------------------------->  dialler
//             <- nonce, errand, HMAC of "dial" and all before it --------
//             -- HMAC of "accept" and the same, or zeros to refuse ----->
//
// Every message has a fixed size, and nothing in one is read before its proof has held. The
// acceptor speaks first, so a dialler sends nothing to a port that another program has.
#pragma once

#include <optional>

#include "transport/tcp/hmac.hpp"
#include "transport/tcp/socket.hpp"

namespace rondel::tcp {

// What a connection is for.
struct Errand {
  enum class Kind : std::uint32_t {
    Control,  // frames between two meshes
    Data,     // one flow of a link
    Probe,    // nothing: the dialler only wants to know whether it gets through
  };

  std::int32_t from, to;
  Kind kind;
  std::uint32_t flow = 0;
  std::uint64_t channel = 0;
};

class Handshake {
 public:
  // The `number` of `Broken` if the other end is not the rank that was dialled, or not of the job.
  static constexpr int kStranger = -1;

  // Each end knows only its own part of the errand: the dialler all of it, the acceptor its rank.
  static Handshake dial(const Endpoint& endpoint, Errand errand);
  static Handshake accept(Socket socket, int rank);

  // Call this when the socket is readable. Returns whether both proofs have held, or throws.
  bool advance(const std::string& secret);

  const Errand& errand() const { return transcript_.errand; }
  Socket socket;

 private:
  using Nonce = std::array<unsigned char, 16>;
  struct Transcript {
    std::array<char, 8> protocol;
    Nonce acceptors, diallers;
    Errand errand;
    Digest diallers_proof, acceptors_proof;
  };

  Handshake() = default;
  bool read_up_to(std::size_t end);
  void write_up_to(std::size_t end);
  Digest proof(const std::string& secret, std::string role) const;

  Transcript transcript_{};
  std::size_t position_ = 0;         // in the transcript, which both ends fill in turns
  std::optional<int> accepting_as_;  // this rank, on the acceptor's side
};

// Returns what keeps this process from the rank at the endpoint, or nothing. It waits for a time.
std::string probe(const std::string& secret, int rank, const Endpoint& endpoint,
                  Clock::duration limit);

}  // namespace rondel::tcp
