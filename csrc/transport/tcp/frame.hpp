// What travels on a control connection, once both ends have proved the job's secret.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include "transport/tcp/socket.hpp"

namespace rondel::tcp {

struct Frame {
  // A longer message is sent in parts.
  static constexpr std::size_t kMostBytes = 4 << 20;

  enum class Kind : std::uint32_t {
    Message,  // for whoever takes from `channel` and `tag`
    Resting,  // the sender is in no world, and may exit
    Working,
    Lost,   // `rank` is gone, and the body says how that was seen
    Abort,  // `rank` has failed, and every rank is to exit with the status `tag`
  };
  struct Header {
    Kind kind;
    std::int32_t rank = 0, tag = 0;
    std::uint32_t bytes = 0;
    std::uint64_t channel = 0;
  };

  static std::string encode(Header header, std::string_view body = {}) {
    header.bytes = std::uint32_t(body.size());
    return std::string(reinterpret_cast<const char*>(&header), sizeof(header)).append(body);
  }

  Header header{};
  std::string body{};
};

// Cuts a stream into frames, however the stream itself is cut.
class FrameParser {
 public:
  explicit FrameParser(int ranks) : ranks_(ranks) {}

  // Takes bytes from the front of `input`, until a frame is whole. Throws `Broken` at a bad header.
  std::optional<Frame> parse(std::string_view& input) {
    Frame::Header& header = frame_.header;
    if (header_bytes_ < sizeof(header)) {
      const std::size_t bytes = input.copy(reinterpret_cast<char*>(&header) + header_bytes_,
                                           sizeof(header) - header_bytes_);
      input.remove_prefix(bytes);
      if ((header_bytes_ += bytes) < sizeof(header)) return std::nullopt;
      if (header.kind > Frame::Kind::Abort || header.rank < 0 || header.rank >= ranks_ ||
          header.bytes > Frame::kMostBytes)
        throw Broken("A frame is damaged", EPROTO);
      frame_.body.reserve(header.bytes);
    }
    const std::string_view part = input.substr(0, header.bytes - frame_.body.size());
    frame_.body += part;
    input.remove_prefix(part.size());
    if (frame_.body.size() < header.bytes) return std::nullopt;
    header_bytes_ = 0;
    return std::exchange(frame_, {});
  }

 private:
  int ranks_;
  Frame frame_;
  std::size_t header_bytes_ = 0;
};

}  // namespace rondel::tcp
