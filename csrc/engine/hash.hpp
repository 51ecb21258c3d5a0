// A 64-bit hash that every build computes alike, which std::hash does not promise.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <type_traits>

namespace rondel {

class Hash {
 public:
  template <class... Parts>
  explicit Hash(const Parts&... parts) {
    (add(parts), ...);
  }

  template <class Number>
    requires std::is_integral_v<Number> || std::is_enum_v<Number>
  void add(Number number) {  // the finaliser of SplitMix64
    state_ = (state_ ^ std::uint64_t(number)) + 0x9e3779b97f4a7c15;
    state_ = (state_ ^ (state_ >> 30)) * 0xbf58476d1ce4e5b9;
    state_ = (state_ ^ (state_ >> 27)) * 0x94d049bb133111eb;
    state_ ^= state_ >> 31;
  }

  void add(double number) { add(std::bit_cast<std::uint64_t>(number)); }

  void add(std::string_view text) {
    add(text.size());
    for (std::size_t at = 0; at < text.size(); at += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, text.data() + at, std::min<std::size_t>(8, text.size() - at));
      add(word);
    }
  }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

// Of much memory, about as fast as it can be read: Fletcher's two sums, in several lanes.
// Checkpoints of format 2 store its values, so they must never change.
inline std::uint64_t checksum(const std::byte* data, std::size_t bytes) {
  constexpr std::size_t kLanes = 8, kStride = 4 * kLanes;
  std::uint64_t sums[kLanes] = {}, sums_of_sums[kLanes] = {};
  for (; bytes >= kStride; data += kStride, bytes -= kStride) {
    std::uint32_t words[kLanes];
    std::memcpy(words, data, kStride);
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      sums_of_sums[lane] += sums[lane] += words[lane];
  }
  Hash hash(std::string_view(reinterpret_cast<const char*>(data), bytes));
  for (std::size_t lane = 0; lane < kLanes; ++lane)
    hash = Hash(hash.value(), sums[lane], sums_of_sums[lane]);
  return hash.value();
}

}  // namespace rondel
