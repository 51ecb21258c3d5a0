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

nccl::Op op_of(Verb verb) {
  switch (verb) {
    case Verb::Mean:    return nccl::Op::Average;
    case Verb::Min:     return nccl::Op::Min;
    case Verb::Max:     return nccl::Op::Max;
    case Verb::Product: return nccl::Op::Product;
    default:            return nccl::Op::Sum;
  }
  // clang-format on
}

}  // namespace

Nccl::Nccl(const nccl::Calls& calls, Gpu& gpu, const nccl::Id& id, int rank, int ranks,
           std::uint64_t& bytes_sent)
    : calls_(calls), gpu_(gpu), bytes_sent_(bytes_sent) {
  for (int peer = 0; peer < ranks; ++peer) peers_.emplace_back(*this, peer);
  const Gpu::Scope scope(gpu_);  // NCCL takes the GPU from the current context
  nccl::Config config;
  try {
    began(calls_.init(&comm_, ranks, id, rank, &config), "ncclCommInitRankConfig");
  } catch (const Error&) {
    abort();
    throw;
  }
}

void Nccl::began(Result result, const char* call) {
  last_call_ = call;
  in_progress_ = true;
  calls_.check(result, call);
}

bool Nccl::finished() {
  Result state = Result::Success;
  calls_.check(calls_.state(comm_, &state), "ncclCommGetAsyncError");
  calls_.check(state, in_progress_ ? last_call_ : "NCCL");
  in_progress_ = state == Result::InProgress;
  return !in_progress_;
}

void Nccl::flush() {
  if (group_.empty()) return;
  const Gpu::Scope scope(gpu_);
  calls_.check(calls_.group_start(), "ncclGroupStart");
  // A group must be ended even after an error, which ncclGroupEnd then returns too.
  for (const auto& [data, bytes, peer, outgoing, scratch] : group_) {
    if (outgoing) {
      calls_.send(data, bytes, nccl::Type::UInt8, peer, comm_, gpu_.stream());
    } else {
      calls_.receive(data, bytes, nccl::Type::UInt8, peer, comm_, gpu_.stream());
    }
  }
  group_.clear();
  began(calls_.group_end(), "a group of ncclSend and ncclRecv");
}

// ncclAvg multiplies by 1/n rounded to the dtype, which is a bias unless n is a power of two.
bool Nccl::has(Kind, DType dtype, Verb verb) const {
  return type_of(dtype) && (verb != Verb::Mean || std::has_single_bit(peers_.size()));
}

void Nccl::start(const Call& call) {
  const Gpu::Scope scope(gpu_);
  const auto& [kind, in, out, count, dtype, verb, root] = call;
  const nccl::Type type = *type_of(dtype);
  const cu::Stream stream = gpu_.stream();
  switch (kind) {
    case Kind::Allreduce:
      return began(calls_.allreduce(in, out, count, type, op_of(verb), comm_, stream),
                   "ncclAllReduce");
    case Kind::ReduceScatter:
      return began(calls_.reduce_scatter(in, out, count, type, op_of(verb), comm_, stream),
                   "ncclReduceScatter");
    case Kind::Broadcast:
      return began(calls_.broadcast(in, out, count, type, root, comm_, stream), "ncclBroadcast");
    case Kind::Allgather:
      return began(calls_.allgather(in, out, count, type, comm_, stream), "ncclAllGather");
  }
}

void Nccl::finalize() {
  const Gpu::Scope scope(gpu_);
  began(calls_.finalize(comm_), "ncclCommFinalize");
}

void Nccl::destroy() {
  const Gpu::Scope scope(gpu_);
  calls_.check(calls_.destroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
}

void Nccl::abort() noexcept {
  if (!comm_) return;
  try {
    const Gpu::Scope scope(gpu_);
    calls_.abort(std::exchange(comm_, nullptr));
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
