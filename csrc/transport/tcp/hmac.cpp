#include "transport/tcp/hmac.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace rondel::tcp {
namespace {

using Word = std::uint32_t;
using Hash = std::array<Word, 8>;
constexpr std::size_t kBlockBytes = 64;

// These are the fractions of the square roots of the first 8 primes, and of the cube roots of 64.
constexpr Hash kInitial{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                        0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr Word kRounds[]{
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

void compress(Hash& hash, std::string_view block) {
  using std::rotr;
  Word w[64]{};
  for (std::size_t i = 0; i < kBlockBytes; ++i) w[i / 4] = w[i / 4] << 8 | std::uint8_t(block[i]);
  for (int t = 16; t < 64; ++t) {
    w[t] = w[t - 16] + (rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ w[t - 15] >> 3) + w[t - 7] +
           (rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ w[t - 2] >> 10);
  }
  Hash state = hash;
  for (int t = 0; t < 64; ++t) {
    const auto [a, b, c, d, e, f, g, h] = state;
    const Word first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[t] + w[t];
    const Word second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    state = {first + second, a, b, c, d + first, e, f, g};
  }
  for (int i = 0; i < 8; ++i) hash[i] += state[i];
}

std::string sha256(std::string text) {
  const std::uint64_t bits = 8 * text.size();
  text += '\x80';
  text.resize((text.size() + 8 + kBlockBytes - 1) / kBlockBytes * kBlockBytes - 8);
  for (int shift = 56; shift >= 0; shift -= 8) text += char(bits >> shift);
  Hash hash = kInitial;
  for (std::size_t at = 0; at < text.size(); at += kBlockBytes)
    compress(hash, std::string_view(text).substr(at));
  std::string digest;
  for (const Word word : hash) {
    for (int shift = 24; shift >= 0; shift -= 8) digest += char(word >> shift);
  }
  return digest;
}

}  // namespace

Digest hmac(std::string key, std::string_view message) {
  if (key.size() > kBlockBytes) key = sha256(key);
  key.resize(kBlockBytes);
  std::string inner = key, outer = key;
  for (char& byte : inner) byte ^= 0x36;
  for (char& byte : outer) byte ^= 0x5c;
  Digest digest;
  std::ranges::copy(sha256(outer + sha256(inner.append(message))), digest.begin());
  return digest;
}

bool are_equal(const Digest& one, const Digest& other) {
  volatile unsigned char difference = 0;  // The compiler may then not stop at the first.
  for (std::size_t i = 0; i < one.size(); ++i) difference = difference | (one[i] ^ other[i]);
  return difference == 0;
}

}  // namespace rondel::tcp
