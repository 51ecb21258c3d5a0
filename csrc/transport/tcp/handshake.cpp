#include "transport/tcp/handshake.hpp"

#include <poll.h>
#include <sys/random.h>

#include <cerrno>
#include <cstddef>

namespace rondel::tcp {
namespace {

// The digit counts changes to the handshake and to the frames that follow it.
constexpr std::array kProtocol{'r', 'o', 'n', 'd', 'e', 'l', '/', '1'};

void randomize(std::span<unsigned char> nonce) {
  if (getrandom(nonce.data(), nonce.size(), 0) != std::ssize(nonce)) throw Broken(errno);
}

}  // namespace

Handshake Handshake::dial(const Endpoint& endpoint, Errand errand) {
  Handshake self;
  self.socket = Socket::connect(endpoint);
  self.transcript_.errand = errand;
  randomize(self.transcript_.diallers);
  return self;
}

Handshake Handshake::accept(Socket socket, int rank) {
  Handshake self;
  self.socket = std::move(socket);
  self.accepting_as_ = rank;
  self.transcript_.protocol = kProtocol;
  randomize(self.transcript_.acceptors);
  self.write_up_to(offsetof(Transcript, diallers));
  return self;
}

bool Handshake::advance(const std::string& secret) {
  static_assert(std::has_unique_object_representations_v<Transcript> && sizeof(Transcript) == 128);
  constexpr std::size_t kGreeting = offsetof(Transcript, diallers);
  constexpr std::size_t kRequest = offsetof(Transcript, acceptors_proof);
  bool holds;
  if (accepting_as_) {
    if (!read_up_to(kRequest)) return false;
    holds = are_equal(transcript_.diallers_proof, proof(secret, "dial")) &&
            errand().to == *accepting_as_;
    if (holds) transcript_.acceptors_proof = proof(secret, "accept");
    write_up_to(sizeof(Transcript));
  } else {
    if (position_ < kGreeting) {
      if (!read_up_to(kGreeting)) return false;
      if (transcript_.protocol != kProtocol) throw Broken("Another program answers", kStranger);
      transcript_.diallers_proof = proof(secret, "dial");
      write_up_to(kRequest);
    }
    if (!read_up_to(sizeof(Transcript))) return false;
    holds = are_equal(transcript_.acceptors_proof, proof(secret, "accept"));
  }
  if (!holds) throw Broken("A rank with another secret answers", kStranger);
  return true;
}

bool Handshake::read_up_to(std::size_t end) {
  const std::size_t bytes =
      socket.receive(reinterpret_cast<char*>(&transcript_) + position_, end - position_);
  statistics().control_bytes += bytes;
  return (position_ += bytes) == end;
}

// A new socket always has room for so few bytes.
void Handshake::write_up_to(std::size_t end) {
  const std::size_t bytes =
      socket.send(reinterpret_cast<char*>(&transcript_) + position_, end - position_);
  statistics().control_bytes += bytes;
  if ((position_ += bytes) != end) throw Broken(ENOBUFS);
}

Digest Handshake::proof(const std::string& secret, std::string role) const {
  const auto* const start = reinterpret_cast<const char*>(&transcript_);
  return hmac(secret, role.append(start, offsetof(Transcript, diallers_proof)));
}

std::string probe(const std::string& secret, int rank, const Endpoint& endpoint,
                  Clock::duration limit) {
  const Clock::time_point end = Clock::now() + limit;
  try {
    Handshake handshake = Handshake::dial(endpoint, {0, rank, Errand::Kind::Probe});
    while (!handshake.advance(secret)) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now()).count();
      if (left <= 0) return "No answer";
      pollfd wanted{handshake.socket.descriptor(), POLLIN, 0};
      poll(&wanted, 1, int(left));
    }
    return "";
  } catch (const Broken& broken) {
    return broken.what();
  }
}

}  // namespace rondel::tcp
