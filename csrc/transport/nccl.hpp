// GPU to GPU over NCCL: links made of ncclSend and ncclRecv, and NCCL's own collectives.
//
// The executor goes in lock step here. All messages of a tick form one group, which NCCL runs as
// one kernel on the GPU's stream, and the kernels that add come between groups. So a message counts
// as sent, or as arrived, once its group is on the stream, and the host never waits for the GPU.
//
// The communicator is a blocking one, since a non-blocking one starts a thread for every call. Such
// a call waits for the other ranks when NCCL first connects them. So it is made on the engine's
// thread only if the engine has nothing else to do, and otherwise on a thread of its own.
// `finished` tells when the call's work is on the stream.
#pragma once

#include <deque>
#include <future>

#include "device/cuda/gpu.hpp"
#include "transport/nccl_library.hpp"
#include "transport/transport.hpp"
#include "transport/vendor.hpp"

namespace rondel {

class Nccl final : public Transport, public Vendor {
 public:
  // Starts to connect. Wait for `finished`. While `may_block` is true, a call may keep its thread.
  Nccl(const nccl::Calls& calls, Gpu& gpu, const nccl::Id& id, int rank, int ranks,
       const bool& may_block, std::uint64_t& bytes_sent);

  Link& link(int peer) override { return peers_[peer]; }
  // A group costs the host tens of microseconds, so its messages are large.
  Pace pace() const override { return {16 << 20, 1}; }
  bool flush() override;

  bool has(Kind kind, DType dtype, KernelOp kernel_op) const override;
  bool has_rounded_mean(DType dtype) const override { return size_of(dtype) >= 4; }
  std::size_t most_bytes() const override { return std::size_t(1) << 62; }
  bool fuses() const override { return true; }
  void start(std::span<const Call> calls) override;
  // Also throws the error that NCCL has met on its own threads, if there is one.
  bool finished() override;

  // To close: `finalize`, wait for `finished`, and `destroy`.
  void finalize();
  void destroy();
  // Ends the kernels that wait for other ranks, whose results are then undefined. An abort may wait
  // for any kernel on the GPU, so all of the rank's communicators must go at once. It also waits
  // for a call that is still running.
  static void abort(std::span<Nccl* const> all) noexcept;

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

  template <class Function>
  void issue(const char* name, bool on_this_thread, Function function);
  template <class Function>
  nccl::Result grouped(Function function) const;
  nccl::Result enqueue(const Call& call, cu::Stream stream) const;
  bool is_on_stream() { return group_.empty() && (!in_progress_ || finished()); }

  const nccl::Calls& calls_;
  Gpu& gpu_;
  const bool& may_block_;
  std::uint64_t& bytes_sent_;
  nccl::Comm comm_ = nullptr;
  std::deque<Peer> peers_;
  std::vector<Message> group_;
  std::vector<Call> started_;
  const char* last_call_ = "";
  bool in_progress_ = false;
  std::future<nccl::Result> running_;  // the call that has a thread of its own
};

}  // namespace rondel
