#include "device/cuda/gpu.hpp"

#include <bit>
#include <cstdint>

#include "device/cuda/nvrtc.hpp"

namespace rondel {
namespace {

// What the pool keeps between operations. More goes back to the driver, for torch to use.
constexpr std::uint64_t kKeptBytes = 128 << 20;
constexpr unsigned long long kMostTiles = 0x7fffffff;  // CUDA's limit on a grid

cu::Address address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

struct Free {
  void operator()(std::byte* memory) const noexcept {
    try {
      const Gpu::Scope scope(gpu);
      driver.free(address_of(memory), stream);
    } catch (const Error&) {  // the context is lost, and its memory with it
    }
  }
  const Gpu& gpu;
  const cu::Driver& driver;
  cu::Stream stream;
};

struct Refusal {  // a target for `dispatch`
  template <class, class>
  void combine() {}
  template <class, class>
  void convert() {}
  void refuse() { throw Error("no kernel serves these dtypes"); }
};

// A copy comes as bytes. It goes as the widest integers that every segment is made of.
DType copy_type(std::span<const Segment> segments, std::size_t item_bytes) {
  unsigned long long bits = 0;
  for (const Segment& segment : segments) {
    bits |= address_of(segment.out) | address_of(segment.first) | segment.count * item_bytes;
  }
  return bits % 8 == 0   ? DType::UInt64
         : bits % 4 == 0 ? DType::UInt32
         : bits % 2 == 0 ? DType::UInt16
                         : DType::UInt8;
}

}  // namespace

Gpu& Gpu::open(int ordinal, const Libraries& libraries) {
  static std::mutex mutex;
  static auto& opened = *new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = opened[ordinal];
  if (!gpu) gpu = new Gpu(ordinal, libraries);
  return *gpu;
}

Gpu::Gpu(int ordinal, const Libraries& libraries) : driver_(libraries.driver) {
  int device = 0;
  driver_.check(driver_.device(&device, ordinal), "find the GPU");
  const auto attribute = [&](cu::Attribute which) {
    int value = 0;
    driver_.check(driver_.attribute(&value, which, device), "describe the GPU");
    return value;
  };
  const int architecture = 10 * attribute(cu::Attribute::Major) + attribute(cu::Attribute::Minor);
  if (architecture < 70 || !attribute(cu::Attribute::HasMemoryPools)) {
    throw Error("cuda:" + std::to_string(ordinal) + " is an sm_" + std::to_string(architecture) +
                ", but Rondel needs sm_70 (Volta) or later, with CUDA's memory pools. Use another "
                "GPU, or pass tensors on the CPU.");
  }
  driver_.check(driver_.uuid(&uuid_, device), "describe the GPU");
  const std::string cubin =
      nvrtc::compile_kernels(libraries.nvrtc, architecture, driver_.major).cubin;

  driver_.check(driver_.retain_context(&context_, device), "open the GPU");
  const Scope scope(*this);
  int lowest = 0, highest = 0;
  driver_.check(driver_.priorities(&lowest, &highest), "make a stream");
  driver_.check(driver_.create_stream(&stream_, cu::kNonBlockingStream, highest), "make a stream");

  const cu::PoolProperties properties{.device = device};
  std::uint64_t kept = kKeptBytes;
  driver_.check(driver_.create_pool(&pool_, &properties), "make a memory pool");
  driver_.check(driver_.set_pool(pool_, cu::PoolAttribute::ReleaseThreshold, &kept),
                "make a memory pool");

  cu::Module module = nullptr;
  driver_.check(driver_.load_module(&module, cubin.data()), "load Rondel's kernels");
  // Each kernel runs once now, on nothing. Loaded lazily, it would wait for the running kernels,
  // which can deadlock against NCCL's.
#define RONDEL_NAME(name, T) std::pair(DType::name, "rondel_" #name),
  for (const auto& [type, name] : {RONDEL_TYPES(RONDEL_NAME)}) {
    driver_.check(driver_.function(&functions_[type], module, name), "load Rondel's kernels");
    Batch nothing{{Verb::Sum, type, type}, 1, {1}, {}};
    launch(nothing);
  }
}

Gpu::Scope::Scope(const Gpu& gpu) : driver_(gpu.driver_) {
  driver_.check(driver_.push_context(gpu.context_), "enter the GPU's context");
}

Gpu::Scope::~Scope() {
  cu::Context left = nullptr;
  driver_.pop_context(&left);
}

Memory Gpu::allocate(std::size_t bytes) {
  const Scope scope(*this);
  cu::Address address = 0;
  driver_.check(driver_.allocate(&address, std::max<std::size_t>(bytes, 1), pool_, stream_),
                "allocate a buffer");
  return Memory(reinterpret_cast<std::byte*>(address), Free{*this, driver_, stream_});
}

Memory Gpu::allocate_pinned(std::size_t bytes) {
  bytes = std::bit_ceil(bytes);
  void* memory = nullptr;
  {
    const std::lock_guard lock(pinned_mutex_);
    if (const auto spare = spare_pinned_.extract(bytes)) memory = spare.mapped();
  }
  if (!memory) {
    const Scope scope(*this);
    driver_.check(driver_.allocate_pinned(&memory, bytes, cu::kMappedOnDevice), "pin a buffer");
  }
  return Memory(static_cast<std::byte*>(memory), [this, bytes](std::byte* dropped) {
    const std::lock_guard lock(pinned_mutex_);
    spare_pinned_.emplace(bytes, dropped);
  });
}

void Gpu::move_out(Memory memory, std::byte* to, std::size_t bytes, cu::Stream stream) const {
  const Scope scope(*this);
  std::get_deleter<Free>(memory)->stream = stream;
  if (bytes == 0) return;
  driver_.check(driver_.copy(address_of(to), address_of(memory.get()), bytes, stream), "copy");
}

Event Gpu::mark(cu::Stream stream) const {
  const Scope scope(*this);
  cu::Event created = nullptr;
  driver_.check(driver_.create_event(&created, cu::kEventWithoutTiming), "make an event");
  Event event(created, driver_.destroy_event);
  driver_.check(driver_.record_event(created, stream), "record an event");
  return event;
}

void Gpu::hold(cu::Stream stream, const Event& until) const {
  const Scope scope(*this);
  driver_.check(driver_.wait_event(stream, until.get(), 0), "make a stream wait");
}

bool Gpu::has_reached(const Event& event) const {
  const Scope scope(*this);
  const cu::Result result = driver_.query_event(event.get());
  if (result == cu::Result::NotReady) return false;
  driver_.check(result, "run the GPU's work");
  return true;
}

bool Gpu::is_pending(const Event& event) const noexcept {
  try {
    return !has_reached(event);
  } catch (const Error&) {
    return false;
  }
}

bool Gpu::is_capturing(cu::Stream stream) const {
  const Scope scope(*this);
  cu::Capture capture{};
  driver_.check(driver_.capture(stream, &capture), "look at the current stream");
  return capture != cu::Capture::None;
}

void Gpu::launch(const Kernel& kernel, std::span<const Segment> segments) {
  Batch batch{};
  batch.kernel = kernel;
  const std::size_t item_bytes = size_of(kernel.from);
  if (only_copies(kernel)) batch.kernel.from = batch.kernel.to = copy_type(segments, item_bytes);
  dispatch(batch.kernel, Refusal());

  const std::size_t in_bytes = size_of(batch.kernel.from);
  const unsigned long long tile = tile_elements(std::max(in_bytes, size_of(batch.kernel.to)));
  unsigned long long tiles = 0;
  for (Segment segment : segments) {
    segment.count = segment.count * item_bytes / in_bytes;
    const unsigned long long own = (segment.count + tile - 1) / tile;
    if (batch.count == Batch::kMostSegments || tiles + own > kMostTiles) {
      launch(batch);
      tiles = batch.count = 0;
    }
    batch.ends[batch.count] = unsigned(tiles += own);
    batch.segments[batch.count++] = segment;
  }
  launch(batch);
}

void Gpu::launch(Batch& batch) {
  const Scope scope(*this);
  void* arguments[] = {&batch};
  driver_.check(driver_.launch(functions_.at(batch.kernel.from), batch.ends[batch.count - 1], 1, 1,
                               kThreads, 1, 1, 0, stream_, arguments, nullptr),
                "launch a kernel");
}

}  // namespace rondel
