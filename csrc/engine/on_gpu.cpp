#include "engine/on_gpu.hpp"

#include "engine/diagnostics.hpp"
#include "engine/join.hpp"

namespace rondel {
namespace {

// Runs an operation's work in the GPU's context, and on the stream of its graph if it has one.
class InContext final : public Activity {
 public:
  InContext(const Operation& operation, Routine work)
      : operation_(operation), work_(std::move(work)) {}

  Progress advance() override {
    const Gpu::Scope scope(operation_.access->gpu);
    const Gpu::Redirection redirection(operation_.access->gpu, operation_.graph);
    return work_.advance();
  }

 private:
  const Operation& operation_;
  Routine work_;
};

// A replay runs no code on the host. Returns what would need some, or null.
const char* obstacle_to_capture(const Operation& operation, const Context& context) {
  const CollectiveSpec& spec = operation.call.spec;
  const GpuRoute& route = context.gpus;
  if (spec.kind == Kind::Allreduce && spec.reduction == Reduction::Adasum)
    return "Adasum is computed on the host. Use another op, or make the call outside the graph.";
  if (context.topology.size() == 1 || route.uses_nccl()) return nullptr;
  if (route.is_connected() || operation.access->requested == GpuAccess::GpuTransport::Staging) {
    return "its data goes through host memory. Give each rank a GPU of its own, and leave "
           "RONDEL_TRANSPORT unset, so that NCCL is used.";
  }
  return "its ranks have not connected their GPUs yet. Make the call once before the capture, as "
         "the steps that warm a graph up do.";
}

Routine connect(Operation& operation, const Context& context) {
  GpuWatch& watch = operation.access->watch;
  co_await context.token.take(context.group, context.exchange);  // connecting uses the GPU too
  const GpuWatch::Ticket ticket = watch.open(operation.call, context.group, nullptr);
  co_await context.gpus.connect(operation.access, operation.error);
  watch.close(ticket, nullptr);
  context.token.give_back();
}

Routine launch(Operation& operation, const Context& context, Mover move_data) {
  Gpu& gpu = operation.access->gpu;
  GpuWatch& watch = operation.access->watch;
  const GpuWatch::Ticket ticket = watch.open(operation.call, context.group, operation.input_ready);
  operation.reached_gpu = true;
  gpu.hold(gpu.stream(), operation.input_ready);
  if (operation.is_proxy) co_await fill_on_gpu(operation, gpu);
  co_await move_data(operation, context, context.gpus.path());
  operation.result = watch.close(ticket, gpu.mark(gpu.stream()));
}

// The events of a capture only join its streams. Nobody may ask whether they have been reached.
Routine capture(Operation& operation, const Context& context, Mover move_data) {
  Gpu& gpu = operation.access->gpu;
  GpuWatch& watch = operation.access->watch;
  const GpuWatch::Ticket ticket = watch.open(operation.call, context.group, nullptr);
  gpu.hold(gpu.stream(), operation.input_ready);
  const volatile std::uint64_t* const begun = gpu.count_passes();
  co_await move_data(operation, context, context.gpus.path());
  const volatile std::uint64_t* const finished = gpu.count_passes();
  watch.follow({operation.call, context.group, operation.graph, begun, finished});
  watch.close(ticket, nullptr);
  operation.result = {gpu.mark(gpu.stream())};
}

}  // namespace

Routine queue_on_gpu(Operation& operation, const Context& context, Mover move_data) {
  GpuRoute& route = context.gpus;
  if (const char* obstacle = operation.graph ? obstacle_to_capture(operation, context) : nullptr) {
    operation.error =
        Error(describe_call(operation.call) + " cannot be captured in a CUDA graph: " + obstacle,
              Cause::Usage);
  } else if (!route.is_connected()) {
    co_await connect(operation, context);
  }
  if (operation.error) co_return;
  ++(route.uses_nccl() ? context.counters.over_nccl : context.counters.staged);

  if (route.uses_nccl()) co_await context.token.take(context.group, context.exchange);
  InContext work(operation, (operation.graph ? capture : launch)(operation, context, move_data));
  co_await work;
  if (route.uses_nccl()) context.token.give_back();
}

Routine close_gpus(const Context& context) {
  const bool uses_nccl = context.gpus.uses_nccl();
  if (uses_nccl) co_await context.token.take(context.group, context.exchange);
  co_await context.gpus.close(context.group);
  if (uses_nccl) context.token.give_back();
}

}  // namespace rondel
