#include "engine/report.hpp"

#include "engine/wire.hpp"

namespace rondel {

std::vector<std::byte> Report::encode() const {
  Writer put;
  put(rank);
  put(stuck);
  put(counts);
  put(entries.size());
  for (const auto& [call, awaited] : entries) {
    put(awaited);
    put(call);
  }
  return std::move(put.bytes);
}

Report Report::decode(std::span<const std::byte> bytes) {
  Reader in{bytes};
  Report report;
  report.rank = in.get<int>();
  report.stuck = in.get<bool>();
  report.counts = in.get<Counts>();
  for (std::size_t left = in.count(); left > 0; --left) {
    const bool awaited = in.get<bool>();
    report.entries.push_back({in.call(), awaited});
  }
  return report;
}

}  // namespace rondel
