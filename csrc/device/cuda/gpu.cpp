#include "device/cuda/gpu.hpp"

#include "device/cuda/nvrtc.hpp"

namespace rondel {
namespace {

constexpr unsigned long long kMostTiles = 0x7fffffff;  // CUDA's limit on a grid

thread_local const Gpu* entered = nullptr;
thread_local const Gpu::Redirection* redirection = nullptr;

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
    bits |=
        cu::address_of(segment.out) | cu::address_of(segment.first) | segment.count * item_bytes;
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
  driver_.check(driver_.uuid(&identity_.uuid, device), "describe the GPU");
  driver_.check(driver_.bus(identity_.bus.data(), int(identity_.bus.size()), device),
                "describe the GPU");
  const std::string cubin =
      nvrtc::compile_kernels(libraries.nvrtc, architecture, driver_.major).cubin;

  driver_.check(driver_.retain_context(&context_, device), "open the GPU");
  const Scope scope(*this);
  int lowest = 0, highest = 0;
  driver_.check(driver_.priorities(&lowest, &highest), "make a stream");
  for (cu::Stream* stream : {&stream_, &capture_stream_}) {
    driver_.check(driver_.create_stream(stream, cu::kNonBlockingStream, highest), "make a stream");
  }

  const cu::PoolProperties properties{.device = device};
  driver_.check(driver_.create_pool(&pool_, &properties), "make a memory pool");

  cu::Module module = nullptr;
  driver_.check(driver_.load_module(&module, cubin.data()), "load Rondel's kernels");
  // Each kernel runs once now, on nothing. Loaded lazily, it would wait for the running kernels,
  // which can deadlock against NCCL's.
#define RONDEL_NAME(name, T) std::pair(DType::name, "rondel_" #name),
  for (const auto& [type, name] : {RONDEL_TYPES(RONDEL_NAME)}) {
    driver_.check(driver_.function(&functions_[type], module, name), "load Rondel's kernels");
    Batch nothing{{KernelOp::Sum, type, type}, 1, {1}, {}};
    launch(nothing);
  }
}

Gpu::Scope::Scope(const Gpu& gpu) : gpu_(gpu), outer_(entered) {
  if (outer_ == &gpu) return;
  gpu.driver_.check(gpu.driver_.push_context(gpu.context_), "enter the GPU's context");
  gpu.driver_.swap_capture_mode(&mode_);
  entered = &gpu;
}

Gpu::Scope::~Scope() {
  if (outer_ == &gpu_) return;
  entered = outer_;
  gpu_.driver_.swap_capture_mode(&mode_);
  cu::Context left = nullptr;
  gpu_.driver_.pop_context(&left);
}

Gpu::Redirection::Redirection(cu::Stream stream) : stream_(stream) { redirection = this; }

Gpu::Redirection::Redirection(const Gpu& gpu, const std::shared_ptr<Graph>& graph)
    : stream_(graph ? gpu.capture_stream_ : gpu.stream_), graph_(graph) {
  redirection = this;
}

Gpu::Redirection::~Redirection() { redirection = nullptr; }

cu::Stream Gpu::stream() const { return redirection ? redirection->stream_ : stream_; }

std::shared_ptr<Graph> Gpu::current_graph() { return redirection ? redirection->graph_ : nullptr; }

// A stream that waits for an event goes by the last record before the wait, so events are reused.
Event Gpu::mark(cu::Stream stream) {
  const Scope scope(*this);
  cu::Event idle = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_events_.empty()) {
    idle = idle_events_.back();
    idle_events_.pop_back();
  }
  if (!idle) driver_.check(driver_.create_event(&idle, cu::kEventWithoutTiming), "make an event");
  Event event(idle, [this](cu::Event dropped) {
    const std::lock_guard lock(mutex_);
    idle_events_.push_back(dropped);
  });
  driver_.check(driver_.record_event(idle, stream), "record an event");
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

void Gpu::synchronize() const {
  const Scope scope(*this);
  driver_.check(driver_.synchronize(), "run the GPU's work");
}

std::shared_ptr<Graph> Gpu::graph_of(cu::Stream stream) {
  const Scope scope(*this);
  cu::Capture capture{};
  std::uint64_t id = 0;
  cu::Graph captured = nullptr;
  driver_.check(driver_.capture(stream, &capture, &id, &captured, nullptr, nullptr),
                "look at the current stream");
  if (capture == cu::Capture::None) return nullptr;
  if (capture != cu::Capture::Active) {
    throw Error("an earlier call has spoiled the capture of this CUDA graph", Cause::Usage);
  }

  const std::lock_guard lock(mutex_);
  std::erase_if(graphs_, [](const auto& entry) { return entry.second.expired(); });
  if (std::shared_ptr<Graph> known = graphs_[id].lock()) return known;
  // CUDA's graph holds one reference, and lets go of it when no replay can come any more.
  using Reference = std::shared_ptr<Graph>;
  const Reference graph = std::make_shared<Graph>(id, of_dead_graphs_);
  const auto release = [](void* held) {
    const std::unique_ptr<Reference> reference(static_cast<Reference*>(held));
    (*reference)->is_alive = false;
  };
  cu::UserObject object = nullptr;
  driver_.check(
      driver_.create_object(&object, new Reference(graph), release, 1, cu::kDestructorIsNotAwaited),
      "follow a graph");
  driver_.check(driver_.attach_object(captured, object, 1, cu::kMoveReference), "follow a graph");
  graphs_[id] = graph;
  return graph;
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
                               kThreads, 1, 1, 0, stream(), arguments, nullptr),
                "launch a kernel");
}

}  // namespace rondel
