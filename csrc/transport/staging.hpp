// GPU to GPU through the host's transport, for sites without NCCL and for ranks that share a GPU.
//
//   tensor --kernel--> pinned cell --the host's link--> pinned cell --kernel--> tensor
//
// Kernels reach pinned memory directly, so packing and adding are the only trips over the bus. A
// link has a few cells each way, and the three legs of different chunks overlap. An event says when
// the GPU is done with a cell.
//
// The host's messages are small, to stay in cache. A kernel for each would take longer to launch
// than to run, so a chunk is large, and crosses the host's link in many parts.
#pragma once

#include <array>

#include "device/cuda/gpu.hpp"
#include "transport/host.hpp"

namespace rondel {

class StagedLink final : public Link {
 public:
  static constexpr int kCells = 4;

  // `part_bytes` is the largest message of the host's link.
  StagedLink(Link& host, std::size_t part_bytes, Gpu& gpu)
      : host_(host), part_bytes_(part_bytes), gpu_(gpu) {}

  bool start_send(Range data) override;
  bool finish_send() override;
  bool start_receive(std::size_t bytes, std::byte* landing) override;
  std::byte* arrived() override;
  void finish_receive() override;
  // Moves parts over the host's link, both ways. Returns whether it got anywhere.
  bool move_parts();

 private:
  struct Cell {
    Memory memory;
    std::size_t capacity = 0, bytes = 0;
    std::size_t started = 0, finished = 0;  // bytes, on the host's link
    Event released;                         // by the GPU; null once it has been reached
  };
  // One direction. It counts the chunks that have been opened, whose parts have all started and
  // have all finished, and that have been retired.
  struct Lane {
    Cell& cell(std::uint64_t chunk) { return cells[chunk % kCells]; }

    std::array<Cell, kCells> cells;
    std::uint64_t opened = 0, started = 0, finished = 0, retired = 0;
    std::size_t largest = 0;
  };

  Cell* open(Lane& lane, std::size_t bytes);
  Cell& grow(Lane& lane, std::uint64_t chunk);
  template <class Start, class Finish>
  bool move_parts(Lane& lane, Start start, Finish finish);

  Link& host_;
  const std::size_t part_bytes_;
  Gpu& gpu_;
  Lane out_, in_;
};

class Staging final : public Transport, public Vendor {
 public:
  Staging(HostTransport& host, Gpu& gpu) : host_(host), gpu_(gpu) {}

  Link& link(int peer) override;
  // At PCIe's 25 to 50 GB/s, a chunk takes ten to twenty times as long as the launch of a kernel.
  Pace pace() const override { return {4 << 20, StagedLink::kCells}; }
  bool flush() override;

  bool has(Kind kind, DType dtype, KernelOp kernel_op) const override {
    return host_.vendor().has(kind, dtype, kernel_op);
  }
  std::size_t most_bytes() const override { return 8 << 20; }
  void start(std::span<const Call> calls) override;
  bool finished() override;

 private:
  HostTransport& host_;
  Gpu& gpu_;
  std::map<int, StagedLink> links_;  // made at first use

  Call call_{};
  Memory pinned_;
  Event packed_;  // null once MPI has the data
};

}  // namespace rondel
