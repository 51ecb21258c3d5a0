#include "engine/report.hpp"

#include "device/error.hpp"

namespace rondel {
namespace {

// Ranks run the same build on the same kind of processor, so plain data travels as it is.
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
  std::vector<std::byte> bytes;
};

struct Reader {
  template <class T>
  T get() {
    T value{};
    if constexpr (Plain<T>) {
      if (bytes.size() < sizeof(T)) throw Error("another rank's report is cut short");
      std::memcpy(&value, bytes.data(), sizeof(T));
      bytes = bytes.subspan(sizeof(T));
    } else {
      for (auto left = get<std::size_t>(); left > 0; --left) {
        value.push_back(get<typename T::value_type>());
      }
    }
    return value;
  }
  std::span<const std::byte> bytes;
};

}  // namespace

std::vector<std::byte> Report::encode() const {
  Writer put;
  put(rank);
  put(stuck);
  put(counts);
  put(entries.size());
  for (const auto& [call, awaited] : entries) {
    put(awaited);
    put(call.recipe);
    put(call.name.has_value());
    if (call.name) put(*call.name);
    put(call.number);
    put(call.shape);
    put(call.manifest != nullptr);
    if (call.manifest) {
      put(call.manifest->entries);
      put(call.manifest->bytes);
    }
    put(call.step);
    put(call.flag_words);
    put(call.on_gpu);
    put(call.site ? *call.site : std::string());
  }
  return std::move(put.bytes);
}

Report Report::decode(std::span<const std::byte> bytes) {
  using Numbers = std::vector<std::uint64_t>;
  Reader in{bytes};
  Report report;
  report.rank = in.get<int>();
  report.stuck = in.get<bool>();
  report.counts = in.get<Counts>();
  report.entries.resize(in.get<std::size_t>());
  for (auto& [call, awaited] : report.entries) {
    awaited = in.get<bool>();
    call.recipe = in.get<Recipe>();
    if (in.get<bool>()) call.name = in.get<std::string>();
    call.number = in.get<std::uint64_t>();
    call.shape = in.get<Numbers>();
    if (in.get<bool>()) {
      auto names = in.get<std::vector<std::string>>();
      call.manifest = std::make_shared<Manifest>(std::move(names), in.get<Numbers>());
    }
    call.step = in.get<std::int64_t>();
    call.flag_words = in.get<std::uint64_t>();
    call.on_gpu = in.get<bool>();
    call.site = std::make_shared<std::string>(in.get<std::string>());
  }
  return report;
}

}  // namespace rondel
