// One GPU, with a stream of Rondel's own on which its work is queued. No call waits for the GPU,
// except `synchronize`.
//
// Kernels and memory are for one thread at a time, as on any device. Events are for any thread.
#pragma once

#include <array>
#include <cstdint>

#include "device/cuda/batch.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/graph.hpp"
#include "device/device.hpp"

namespace rondel {

// A point in a stream's work.
using Event = std::shared_ptr<cu::OpaqueEvent>;

class Gpu final : public Device {
 public:
  struct Libraries {
    std::string driver, nvrtc;
  };
  // The first call for a GPU compiles and loads the kernels. It then lasts as long as the process,
  // so nothing is torn down after the driver has been.
  static Gpu& open(int ordinal, const Libraries& libraries);

  // Makes the GPU's primary context, which torch and CuPy use too, the calling thread's for a time.
  // It also relaxes the thread's capture mode. In the default mode, even a look at an event would
  // spoil a graph that another thread is capturing. A scope inside another costs nothing.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const Gpu& gpu_;
    const Gpu* const outer_;
    cu::CaptureMode mode_ = cu::CaptureMode::Relaxed;
  };

  // For a time, the calling thread's kernels go to another stream, or into a graph.
  class Redirection {
   public:
    explicit Redirection(cu::Stream stream);
    // With no graph, nothing changes.
    Redirection(const Gpu& gpu, const std::shared_ptr<Graph>& graph);
    Redirection(const Redirection&) = delete;
    ~Redirection();

   private:
    friend Gpu;
    cu::Stream stream_;
    std::shared_ptr<Graph> graph_;
  };

  struct Identity {
    cu::Uuid uuid;
    std::array<char, 16> bus;  // the PCI address, which MIG slices of one card have in common
  };
  const Identity& identity() const { return identity_; }
  // Where the calling thread's kernels go.
  cu::Stream stream() const;

  Memory allocate(std::size_t bytes) override;
  Memory allocate_result(std::size_t bytes) override;
  // Host memory that kernels read and write too. Once dropped it is kept for the next caller,
  // since freeing it would wait for the whole GPU. Queued work may still be using it then.
  Memory allocate_pinned(std::size_t bytes);
  // Copies memory from `allocate_result` on another stream, which must have waited for it, and
  // frees it.
  void move_out(Memory memory, std::byte* to, std::size_t bytes, cu::Stream stream) const;
  // Queues a copy into ordinary host memory on that stream.
  void download(std::byte* to, std::byte* from, std::size_t bytes, cu::Stream stream) const;

  // Queues a kernel that adds 1 to a new counter in host memory, which starts at 0 and lasts for
  // good. In a graph, the counter tells how many replays have got that far.
  const volatile std::uint64_t* count_passes();

  // The point after all that is queued on a stream now.
  Event mark(cu::Stream stream);
  // What is queued on the stream from now on starts after the event.
  void hold(cu::Stream stream, const Event& until) const;
  bool has_reached(const Event& event) const;
  // Like the opposite of `has_reached`, but a GPU that has failed has nothing pending.
  bool is_pending(const Event& event) const noexcept;
  // Waits for all work on the GPU, the program's too.
  void synchronize() const;
  // The graph into which the stream is being captured, or null.
  std::shared_ptr<Graph> graph_of(cu::Stream stream);

 private:
  Gpu(int ordinal, const Libraries& libraries);
  void launch(const Kernel& kernel, std::span<const Segment> segments) override;
  void launch(Batch& batch);
  static std::shared_ptr<Graph> current_graph();
  Piece new_block(std::size_t bytes);
  Piece new_block(std::size_t bytes, Graph& graph);
  void recycle(Piece block) noexcept;
  std::byte* pin(std::size_t bytes) const;

  const cu::Driver driver_;
  Identity identity_{};
  cu::Context context_ = nullptr;
  // A stream that has joined a capture stays in it to the end, so captures have their own.
  cu::Stream stream_ = nullptr, capture_stream_ = nullptr;
  cu::Pool pool_ = nullptr;
  std::map<DType, cu::Function> functions_;

  BlockCache scratch_, pinned_, of_dead_graphs_;
  std::span<std::uint64_t> unused_counters_;
  std::uint64_t* one_ = nullptr;

  std::mutex mutex_;  // guards this paragraph
  std::vector<cu::Event> idle_events_;
  std::map<unsigned long long, std::weak_ptr<Graph>> graphs_;  // by id
};

}  // namespace rondel
