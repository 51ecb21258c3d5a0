#include "transport/nccl.hpp"

#include <bit>
#include <optional>
#include <utility>

namespace rondel {
namespace {

using nccl::Result;

std::optional<nccl::Type> type_of(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::UInt8:    return nccl::Type::UInt8;
    case DType::Int8:     return nccl::Type::Int8;
    case DType::UInt32:   return nccl::Type::UInt32;
    case DType::Int32:    return nccl::Type::Int32;
    case DType::UInt64:   return nccl::Type::UInt64;
    case DType::Int64:    return nccl::Type::Int64;
    case DType::Float16:  return nccl::Type::Float16;
    case DType::BFloat16: return nccl::Type::BFloat16;
    case DType::Float32:  return nccl::Type::Float32;
    case DType::Float64:  return nccl::Type::Float64;
    default:              return std::nullopt;
  }
}

nccl::Op op_of(KernelOp kernel_op) {
  switch (kernel_op) {
    case KernelOp::Mean:    return nccl::Op::Average;
    case KernelOp::Min:     return nccl::Op::Min;
    case KernelOp::Max:     return nccl::Op::Max;
    case KernelOp::Product: return nccl::Op::Product;
    default:            return nccl::Op::Sum;
  }
  // clang-format on
}

const char* name_of(Vendor::Kind kind) {
  constexpr const char* kNames[] = {"ncclAllReduce", "ncclBroadcast", "ncclAllGather",
                                    "ncclReduceScatter"};
  return kNames[int(kind)];
}

}  // namespace

template <class Function>
void Nccl::issue(const char* name, bool on_this_thread, Function function) {
  last_call_ = name;
  in_progress_ = true;
  auto call = [this, function = std::move(function)] {
    const Gpu::Scope scope(gpu_);  // NCCL takes the GPU from the current context
    return function();
  };
  if (on_this_thread) return calls_.check(call(), name);
  running_ = std::async(std::launch::async, std::move(call));
}

// A group must be ended even after an error, which ncclGroupEnd then returns too.
template <class Function>
Result Nccl::grouped(Function function) const {
  if (const Result result = calls_.group_start(); result != Result::Success) return result;
  function();
  return calls_.group_end();
}

Nccl::Nccl(const nccl::Calls& calls, Gpu& gpu, const nccl::Id& id, int rank, int ranks,
           const bool& may_block, std::uint64_t& bytes_sent)
    : calls_(calls), gpu_(gpu), may_block_(may_block), bytes_sent_(bytes_sent) {
  for (int peer = 0; peer < ranks; ++peer) peers_.emplace_back(*this, peer);
  issue("ncclCommInitRankConfig", false, [=, this] {
    nccl::Config config;
    return calls_.init(&comm_, ranks, id, rank, &config);
  });
}

// NCCL_COMM_BLOCKING=0 overrides Rondel's choice, and calls are then in progress when they return.
bool Nccl::finished() {
  if (running_.valid()) {
    if (running_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
    calls_.check(running_.get(), last_call_);
  }
  Result state = Result::Success;
  calls_.check(calls_.state(comm_, &state), "ncclCommGetAsyncError");
  calls_.check(state, in_progress_ ? last_call_ : "NCCL");
  in_progress_ = state == Result::InProgress;
  return !in_progress_;
}

bool Nccl::flush() {
  if (group_.empty()) return false;
  issue("a group of ncclSend and ncclRecv", may_block_,
        [this, stream = gpu_.stream(), messages = std::exchange(group_, {})] {
          return grouped([&] {
            for (const auto& [data, bytes, peer, outgoing, scratch] : messages) {
              if (outgoing) {
                calls_.send(data, bytes, nccl::Type::UInt8, peer, comm_, stream);
              } else {
                calls_.receive(data, bytes, nccl::Type::UInt8, peer, comm_, stream);
              }
            }
          });
        });
  return true;
}

// ncclAvg multiplies by 1/n rounded to the dtype, which is a bias unless n is a power of two.
bool Nccl::has(Kind, DType dtype, KernelOp kernel_op) const {
  if (kernel_op >= KernelOp::And) return false;
  return type_of(dtype) && (kernel_op != KernelOp::Mean || std::has_single_bit(peers_.size()));
}

void Nccl::start(std::span<const Call> calls) {
  started_.assign(calls.begin(), calls.end());
  issue(name_of(calls.front().kind), may_block_, [this, stream = gpu_.stream()] {
    if (started_.size() == 1) return enqueue(started_.front(), stream);
    return grouped([&] {
      for (const Call& call : started_) enqueue(call, stream);
    });
  });
}

Result Nccl::enqueue(const Call& call, cu::Stream stream) const {
  const auto& [kind, in, out, count, dtype, kernel_op, root] = call;
  const nccl::Type type = *type_of(dtype);
  switch (kind) {
    case Kind::Allreduce:
      return calls_.allreduce(in, out, count, type, op_of(kernel_op), comm_, stream);
    case Kind::ReduceScatter:
      return calls_.reduce_scatter(in, out, count, type, op_of(kernel_op), comm_, stream);
    case Kind::Broadcast:
      return calls_.broadcast(in, out, count, type, root, comm_, stream);
    default:
      return calls_.allgather(in, out, count, type, comm_, stream);
  }
}

void Nccl::finalize() {
  issue("ncclCommFinalize", false, [this] { return calls_.finalize(comm_); });
}

void Nccl::destroy() {
  const Gpu::Scope scope(gpu_);
  calls_.check(calls_.destroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
}

void Nccl::abort(std::span<Nccl* const> all) noexcept {
  // No thread may be inside a call on a communicator that is being aborted.
  for (Nccl* nccl : all) {
    if (nccl->running_.valid()) nccl->running_.wait();
  }
  try {
    const Gpu::Scope scope(all.front()->gpu_);
    all.front()->grouped([&] {
      for (Nccl* nccl : all) {
        if (nccl->comm_) nccl->calls_.abort(std::exchange(nccl->comm_, nullptr));
      }
    });
  } catch (const Error&) {  // the context is lost, and its kernels with it
  }
}

Nccl::Message& Nccl::Peer::post(std::vector<Message>& queue, std::byte* data, std::size_t bytes) {
  Memory scratch = data ? nullptr : nccl_.gpu_.allocate(bytes);
  queue.push_back({data ? data : scratch.get(), bytes, rank_, &queue == &sends_, scratch});
  return nccl_.group_.emplace_back(queue.back());
}

bool Nccl::Peer::start_send(Range data) {
  const Message& message =
      post(sends_, data.contiguous() ? data.head().data() : nullptr, data.bytes());
  nccl_.gpu_.copy({message.data, message.bytes}, data);  // packs it, unless it is there already
  nccl_.bytes_sent_ += message.bytes;
  return true;
}

bool Nccl::Peer::finish_send() {
  if (!nccl_.is_on_stream()) return false;
  sends_.erase(sends_.begin());
  return true;
}

bool Nccl::Peer::start_receive(std::size_t bytes, std::byte* landing) {
  post(receives_, landing, bytes);
  return true;
}

std::byte* Nccl::Peer::arrived() { return nccl_.is_on_stream() ? receives_.front().data : nullptr; }

}  // namespace rondel
