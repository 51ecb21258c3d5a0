// GPU to GPU through the host's transport, for sites without NCCL and for ranks that share a GPU.
//
//   tensor --kernel--> pinned slot --MPI or shared memory--> pinned slot --kernel--> tensor
//
// Kernels reach pinned memory directly, so packing and adding are the only trips over the bus. A
// link has a few slots each way, and the three legs of different chunks overlap. An event says when
// the GPU is done with a slot.
#pragma once

#include <array>

#include "device/cuda/gpu.hpp"
#include "transport/host.hpp"

namespace rondel {

class StagedLink final : public Link {
 public:
  static constexpr int kSlots = 4;

  StagedLink(Link& host, Gpu& gpu, std::size_t slot_bytes);

  bool start_send(Range data) override;
  bool finish_send() override;
  bool start_receive(std::size_t bytes, std::byte* landing) override;
  std::byte* arrived() override;
  void finish_receive() override;
  // Passes on the chunks that the GPU has packed.
  void forward();

 private:
  struct Slot {
    std::byte* data;
    std::size_t bytes = 0;
    Event released;  // by the GPU; null once it has been reached
  };
  bool is_released(Slot& slot);

  Link& host_;
  Gpu& gpu_;
  Memory memory_;
  std::array<Slot, kSlots> out_, in_;
  std::uint64_t packed_ = 0, forwarded_ = 0, sent_ = 0, posted_ = 0, received_ = 0;
  bool oldest_is_pinned_ = false;
};

class Staging final : public Transport, public Vendor {
 public:
  Staging(HostTransport& host, Gpu& gpu) : host_(host), gpu_(gpu) {}

  Link& link(int peer) override;
  Pace pace() const override { return {host_.pace().chunk_bytes, StagedLink::kSlots}; }
  void flush() override;

  bool has(Kind kind, DType dtype, Verb verb) const override {
    return host_.vendor().has(kind, dtype, verb);
  }
  std::size_t most_bytes() const override { return 8 << 20; }
  void start(const Call& call) override;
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
