// One GPU, with a stream of Rondel's own on which all of its work is queued. No call waits for it.
//
// Kernels and memory are for one thread at a time, as on any device. Events are for any thread.
#pragma once

#include <map>
#include <mutex>

#include "device/cuda/batch.hpp"
#include "device/cuda/driver.hpp"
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
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    const cu::Driver& driver_;
  };

  const cu::Uuid& uuid() const { return uuid_; }
  cu::Stream stream() const { return stream_; }

  Memory allocate(std::size_t bytes) override;
  // Host memory that kernels read and write too. Once dropped it is kept for the next caller,
  // since freeing it would wait for the whole GPU. Queued work may still be using it then.
  Memory allocate_pinned(std::size_t bytes);
  // Copies memory from `allocate` on another stream, which must have waited for it, and frees it.
  void move_out(Memory memory, std::byte* to, std::size_t bytes, cu::Stream stream) const;

  // The point after all that is queued on a stream now.
  Event mark(cu::Stream stream) const;
  // What is queued on the stream from now on starts after the event.
  void hold(cu::Stream stream, const Event& until) const;
  bool has_reached(const Event& event) const;
  // Like the opposite of `has_reached`, but a GPU that has failed has nothing pending.
  bool is_pending(const Event& event) const noexcept;
  bool is_capturing(cu::Stream stream) const;

 private:
  Gpu(int ordinal, const Libraries& libraries);
  void launch(const Kernel& kernel, std::span<const Segment> segments) override;
  void launch(Batch& batch);

  const cu::Driver driver_;
  cu::Uuid uuid_{};
  cu::Context context_ = nullptr;
  cu::Stream stream_ = nullptr;
  cu::Pool pool_ = nullptr;
  std::map<DType, cu::Function> functions_;

  std::mutex pinned_mutex_;
  std::multimap<std::size_t, std::byte*> spare_pinned_;  // by size
};

}  // namespace rondel
