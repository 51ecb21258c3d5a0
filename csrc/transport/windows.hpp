// The memory behind `empty()`. A window has a slice for each rank of a host, and all of them map
// all of it. So a rank can read and write a peer's data where it lies.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "device/buffer.hpp"
#include "transport/shared_memory.hpp"

namespace rondel {

class Window {
 public:
  static std::size_t memory_bytes(int ranks, std::size_t slice_bytes);

  // `id` is the same on all ranks, and `own` is this one's local rank.
  Window(std::shared_ptr<SharedMemory> memory, std::uint64_t id, int own, int ranks);

  std::uint64_t id() const { return id_; }
  std::byte* data() const { return memory_->data(); }
  std::byte* own_slice() const { return data() + own_ * stride_; }
  bool is_own(Piece piece) const;
  // Returns the same place in another local rank's slice.
  std::byte* at_peer(std::byte* own, int peer) const { return own + (peer - own_) * stride_; }

  // Gives this rank's slice its pages, on this rank's memory node.
  void populate(std::size_t bytes);
  // Makes this rank's slice private memory with the same contents, at the same address.
  void withdraw();
  // Frees the slice's pages, unless a forked child may use them. The mapping stays, since the other
  // ranks may still lend from theirs.
  void give_up();
  bool is_given_up_by_all() const { return given_up().load() == ranks_; }

 private:
  std::atomic<int>& given_up() const {
    return *reinterpret_cast<std::atomic<int>*>(data() + ranks_ * stride_);
  }

  const std::shared_ptr<SharedMemory> memory_;
  const std::uint64_t id_;
  const int own_, ranks_;
  const std::ptrdiff_t stride_;
  const int earlier_forks_;
  bool is_withdrawn_ = false;
};

class Windows {
 public:
  // Also unmaps the windows that every rank has given up.
  void add(std::shared_ptr<Window> window);
  // Returns the window whose own slice holds all of the range, or null.
  const Window* holding(Range range) const;
  // For the data of an operation that has failed here, while a slower peer may still be in it.
  // That peer must neither write into the program's array, nor read what the program writes next.
  void withdraw(Range data);
  const Window& by_id(std::uint64_t id) const { return *by_id_.at(id); }

 private:
  std::map<std::uint64_t, std::shared_ptr<Window>> by_id_;
  std::map<std::byte*, const Window*> by_address_;
};

}  // namespace rondel
