// GPU to GPU over NCCL: links made of ncclSend and ncclRecv, and NCCL's own collectives.
//
// The executor goes in lock step here. All messages of a tick form one group, which NCCL runs as
// one kernel on the GPU's stream, and the kernels that add come between groups. So a message counts
// as sent, or as arrived, once its group is on the stream, and the host never waits for the GPU.
//
// The communicator is non-blocking, so that it can be aborted. Its calls return before their work
// is on the stream, and `finished` tells when it is.
#pragma once

#include <deque>

#include "device/cuda/gpu.hpp"
#include "transport/nccl_library.hpp"
#include "transport/transport.hpp"
#include "transport/vendor.hpp"

namespace rondel {

class Nccl final : public Transport, public Vendor {
 public:
  // Starts to connect. Wait for `finished`.
  Nccl(const nccl::Calls& calls, Gpu& gpu, const nccl::Id& id, int rank, int ranks,
       std::uint64_t& bytes_sent);
  ~Nccl() override { abort(); }

  Link& link(int peer) override { return peers_[peer]; }
  // A group costs the host tens of microseconds, so its messages are large.
  Pace pace() const override { return {16 << 20, 1}; }
  void flush() override;

  bool has(Kind kind, DType dtype, Verb verb) const override;
  std::size_t most_bytes() const override { return std::size_t(1) << 62; }
  void start(const Call& call) override;
  // Also throws the error that NCCL has met on its own threads, if there is one.
  bool finished() override;

  // To close: `finalize`, wait for `finished`, and `destroy`.
  void finalize();
  void destroy();
  // Ends the kernels that wait for other ranks, whose results are then undefined.
  void abort() noexcept;

 private:
  struct Message {
    std::byte* data;
    std::size_t bytes;
    int peer;
    bool outgoing;
    Memory scratch;
  };

  class Peer final : public Link {
   public:
    Peer(Nccl& nccl, int rank) : nccl_(nccl), rank_(rank) {}
    bool start_send(Range data) override;
    bool finish_send() override;
    bool start_receive(std::size_t bytes, std::byte* landing) override;
    std::byte* arrived() override;
    void finish_receive() override { receives_.erase(receives_.begin()); }

   private:
    Message& post(std::vector<Message>& queue, std::byte* data, std::size_t bytes);

    Nccl& nccl_;
    int rank_;
    std::vector<Message> sends_, receives_;
  };

  void began(nccl::Result result, const char* call);
  bool is_on_stream() { return group_.empty() && (!in_progress_ || finished()); }

  const nccl::Calls& calls_;
  Gpu& gpu_;
  std::uint64_t& bytes_sent_;
  nccl::Comm comm_ = nullptr;
  std::deque<Peer> peers_;
  std::vector<Message> group_;
  const char* last_call_ = "";
  bool in_progress_ = false;
};

}  // namespace rondel
