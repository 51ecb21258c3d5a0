// A GPU's buffers. All work on scratch memory is on one stream, so a block can serve the next
// operation as soon as the last has been queued.
#include <bit>

#include "device/cuda/gpu.hpp"

namespace rondel {
namespace {

// What is kept between operations. More goes back to the driver, for torch to use.
constexpr std::size_t kKeptBytes = 128 << 20;

// Few sizes make few blocks, and at most a mebibyte of each is lost.
std::size_t block_bytes(std::size_t bytes) {
  constexpr std::size_t kUnit = 1 << 20;
  return bytes < kUnit ? std::bit_ceil(std::max<std::size_t>(bytes, 256))
                       : (bytes + kUnit - 1) / kUnit * kUnit;
}

struct Free {
  void operator()(std::byte* memory) const noexcept {
    try {
      const Gpu::Scope scope(gpu);
      driver.free(cu::address_of(memory), stream);
    } catch (const Error&) {  // the context is lost, and its memory with it
    }
  }
  const Gpu& gpu;
  const cu::Driver& driver;
  cu::Stream stream;
};

}  // namespace

Memory Gpu::allocate(std::size_t bytes) {
  bytes = block_bytes(bytes);
  if (const std::shared_ptr<Graph> graph = current_graph()) {
    Piece block = graph->idle.take(bytes);
    if (block.empty()) block = new_block(bytes, *graph);
    return Memory(block.data(), [graph, block](std::byte*) { graph->idle.put(block); });
  }
  Piece block = scratch_.take(bytes);
  if (block.empty()) block = new_block(bytes);
  return Memory(block.data(), [this, block](std::byte*) { recycle(block); });
}

Memory Gpu::allocate_result(std::size_t bytes) {
  bytes = block_bytes(bytes);
  if (const std::shared_ptr<Graph> graph = current_graph())
    return Memory(graph, new_block(bytes, *graph).data());
  return Memory(new_block(bytes).data(), Free{*this, driver_, stream_});
}

Piece Gpu::new_block(std::size_t bytes) {
  const Scope scope(*this);
  cu::Address address = 0;
  driver_.check(driver_.allocate(&address, bytes, pool_, stream_), "allocate a buffer");
  return {reinterpret_cast<std::byte*>(address), bytes};
}

// NCCL looks a buffer up when it is captured, so the memory must exist by then. That of a pool
// would exist only during a replay.
Piece Gpu::new_block(std::size_t bytes, Graph& graph) {
  Piece block = of_dead_graphs_.take(bytes, 2 * bytes);
  if (block.empty()) {
    const Scope scope(*this);
    cu::Address address = 0;
    driver_.check(driver_.allocate_now(&address, bytes), "allocate a buffer for a graph");
    block = {reinterpret_cast<std::byte*>(address), bytes};
  }
  return graph.blocks.emplace_back(block);
}

void Gpu::recycle(Piece block) noexcept {
  const Free free{*this, driver_, stream_};
  if (block.size() > kKeptBytes) return free(block.data());
  scratch_.put(block);
  while (!(block = scratch_.evict(kKeptBytes)).empty()) free(block.data());
}

std::byte* Gpu::pin(std::size_t bytes) const {
  const Scope scope(*this);
  void* memory = nullptr;
  driver_.check(driver_.allocate_pinned(&memory, bytes, cu::kMappedOnDevice), "pin a buffer");
  return static_cast<std::byte*>(memory);
}

Memory Gpu::allocate_pinned(std::size_t bytes) {
  bytes = std::bit_ceil(bytes);
  Piece block = pinned_.take(bytes, bytes);
  if (block.empty()) block = {pin(bytes), bytes};
  return Memory(block.data(), [this, block](std::byte*) { pinned_.put(block); });
}

void Gpu::move_out(Memory memory, std::byte* to, std::size_t bytes, cu::Stream stream) const {
  const Scope scope(*this);
  if (Free* free = std::get_deleter<Free>(memory)) free->stream = stream;  // a graph keeps its own
  if (bytes == 0) return;
  driver_.check(driver_.copy(cu::address_of(to), cu::address_of(memory.get()), bytes, stream),
                "copy");
}

void Gpu::download(std::byte* to, std::byte* from, std::size_t bytes, cu::Stream stream) const {
  const Scope scope(*this);
  if (bytes > 0) driver_.check(driver_.download(to, cu::address_of(from), bytes, stream), "copy");
}

const volatile std::uint64_t* Gpu::count_passes() {
  constexpr std::size_t kPageBytes = 4096, kBytes = sizeof(std::uint64_t);
  if (unused_counters_.empty()) {
    one_ = reinterpret_cast<std::uint64_t*>(pin(kPageBytes));
    *one_ = 1;
    unused_counters_ = {one_ + 1, kPageBytes / kBytes - 1};
  }
  std::uint64_t* const counter = &(unused_counters_.front() = 0);
  unused_counters_ = unused_counters_.subspan(1);
  const Range total(reinterpret_cast<std::byte*>(counter), kBytes);
  run({KernelOp::Sum, DType::UInt64, DType::UInt64}, total, total,
      {reinterpret_cast<std::byte*>(one_), kBytes});
  return counter;
}

}  // namespace rondel
