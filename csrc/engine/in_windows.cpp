#include "engine/in_windows.hpp"

#include <cstring>

#include "algorithms/algorithms.hpp"
#include "engine/opening.hpp"

namespace rondel {
namespace {

// A tile's result is still in the first-level cache when it is written to the peers.
constexpr std::size_t kTileBytes = 8 << 10, kPartBytes = 256 << 10, kPartsInATurn = 8;

class ShareReduction final : public Activity {
 public:
  ShareReduction(const Operation& operation, const Context& context)
      : cpu_(context.cpu), item_bytes_(size_of(operation.call.spec.wire)) {
    const Topology& topology = context.topology;
    const int ranks = topology.size();
    const std::uint64_t count = operation.input.bytes() / item_bytes_;
    const Block share = consecutive(split(count, ranks, kGrain))[topology.position()];
    next_ = share.input * item_bytes_;
    end_ = next_ + share.count * item_bytes_;
    const Combination combination = combination_of(operation.call.spec, context);
    for (int distance = 0; distance < ranks; ++distance) {
      const int rank = topology.rank_at(topology.position() + distance);
      ranks_.push_back({context.transport.at_peer(operation.input.all(), rank),
                        context.transport.at_peer(operation.output.all(), rank),
                        combination.kernel({0, Action::Reduce, rank, 0, distance, 1})});
    }
  }

  Progress advance() override {
    const std::size_t left = (end_ - next_ + kPartBytes - 1) / kPartBytes;
    const std::size_t parts = std::min(left, kPartsInATurn * cpu_.threads());
    cpu_.for_each_part(parts, [&](std::size_t part) {
      const std::size_t start = next_ + part * kPartBytes, end = std::min(end_, start + kPartBytes);
      for (std::size_t at = start; at < end; at += kTileBytes)
        reduce_tile(at, std::min(kTileBytes, end - at));
    });
    next_ += parts * kPartBytes;
    return parts == left ? Progress::Done : Progress::Some;
  }

 private:
  struct Rank {
    std::byte *input, *output;
    Kernel kernel;  // which adds its input to those of the ranks before it
  };

  void reduce_tile(std::size_t at, std::size_t bytes) const {
    std::byte* const result = ranks_[0].output + at;
    const std::byte* sum = ranks_[0].input + at;
    for (const Rank& peer : std::span(ranks_).subspan(1)) {
      cpu_.run_alone(peer.kernel, {result, sum, peer.input + at, bytes / item_bytes_});
      sum = result;
    }
    for (const Rank& peer : std::span(ranks_).subspan(1))
      std::memcpy(peer.output + at, result, bytes);
  }

  Cpu& cpu_;
  const std::size_t item_bytes_;
  std::vector<Rank> ranks_;  // this one first
  std::size_t next_, end_;
};

}  // namespace

std::optional<std::uint64_t> place_in_windows(const Operation& operation, const Context& context) {
  const CollectiveSpec& spec = operation.call.spec;
  const Range input = operation.input.all(), output = operation.output.all();
  const Window* const in = context.transport.window_of(input);
  const Window* const out = in ? context.transport.window_of(output) : nullptr;
  if (!out || !only_copies(to_wire(spec))) return std::nullopt;
  // Two ranks get the same bits from every algorithm.
  const bool is_direct = spec.algorithm == CollectiveSpec::kAuto
                             ? context.topology.size() == 2 ||
                                   &cheapest_allreduce(context.topology, input.bytes()) == &kDirect
                             : spec.algorithm >= 0 && allreduces()[spec.algorithm] == &kDirect;
  if (!is_direct) return std::nullopt;
  return Hash(in->id(), input.head().data() - in->own_slice(), out->id(),
              output.head().data() - out->own_slice())
      .value();
}

Routine reduce_in_windows(Operation& operation, const Context& context) {
  ShareReduction share(operation, context);
  co_await share;
  // No rank may go on while a peer still reads or writes its data.
  context.exchange.open(Exchange::kAgreed);
  co_await context.exchange;
}

}  // namespace rondel
