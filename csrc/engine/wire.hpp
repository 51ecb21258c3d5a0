// How ranks write to each other about their calls. They run the same build on the same kind of
// processor, so plain data travels as it is. Reading checks all that could lead it astray.
#pragma once

#include <cstring>
#include <span>

#include "device/error.hpp"
#include "engine/call.hpp"

namespace rondel {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

struct Writer {
  template <class T>
  void operator()(const T& value) {
    if constexpr (Plain<T>) {
      const std::size_t at = bytes.size();
      bytes.resize(at + sizeof(T));
      std::memcpy(bytes.data() + at, &value, sizeof(T));
    } else {
      (*this)(value.size());
      for (const auto& item : value) (*this)(item);
    }
  }
  void operator()(const Call& call);

  std::vector<std::byte> bytes;
};

struct Reader {
  template <class T>
  T get() {
    T value{};
    if constexpr (std::is_same_v<T, bool>) {
      value = get<unsigned char>() != 0;
    } else if constexpr (Plain<T>) {
      require(bytes.size() >= sizeof(T));
      std::memcpy(&value, bytes.data(), sizeof(T));
      bytes = bytes.subspan(sizeof(T));
    } else {
      value.resize(count());
      for (auto& item : value) item = get<typename T::value_type>();
    }
    return value;
  }
  Call call();

  // Reads the number of items that follow, each of which takes a byte or more.
  std::size_t count() {
    const auto number = get<std::size_t>();
    require(number <= bytes.size());
    return number;
  }
  static void require(bool condition) {
    if (!condition) throw Error("a message from another rank is damaged");
  }

  std::span<const std::byte> bytes;
};

}  // namespace rondel
