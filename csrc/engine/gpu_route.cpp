#include "engine/gpu_route.hpp"

#include <cstdio>
#include <cstring>

#include "algorithms/algorithms.hpp"
#include "engine/messages.hpp"

namespace rondel {
namespace {

constexpr std::uint64_t kAgreed = 1;  // in place of a signature, within an operation

struct Card {  // what each rank tells the others
  cu::Uuid gpu;
  int nccl_version;  // 0 if it has none
  char nccl_problem[492];
};

template <class Condition>
std::vector<int> ranks_where(std::span<const Card> cards, Condition condition) {
  std::vector<int> ranks;
  for (int rank = 0; rank < int(cards.size()); ++rank) {
    if (condition(cards[rank])) ranks.push_back(rank);
  }
  return ranks;
}

// The ranks of the first GPU that has several, if any has.
std::vector<int> sharers(std::span<const Card> cards) {
  for (const Card& card : cards) {
    auto ranks = ranks_where(cards, [&](const Card& other) { return other.gpu == card.gpu; });
    if (ranks.size() > 1) return ranks;
  }
  return {};
}

std::optional<Error> nccl_refusal(std::span<const Card> cards) {
  const std::string otherwise = ", or set RONDEL_TRANSPORT=mpi to go through host memory.";
  const auto lacking = ranks_where(cards, [](const Card& card) { return !card.nccl_version; });
  if (!lacking.empty()) {
    return Error(rank_list(lacking) + " cannot use NCCL: " + cards[lacking[0]].nccl_problem +
                 "\nInstall it with `pip install nvidia-nccl-cu13` (or -cu12), name a libnccl.so.2 "
                 "in RONDEL_NCCL_LIBRARY" +
                 otherwise);
  }
  const int first = cards[0].nccl_version;
  const auto others =
      ranks_where(cards, [&](const Card& card) { return card.nccl_version != first; });
  if (others.empty()) return std::nullopt;
  return Error("rank 0 has NCCL " + nccl::version_text(first) + ", but rank " +
               std::to_string(others[0]) + " has " +
               nccl::version_text(cards[others[0]].nccl_version) +
               ".\nInstall the same one on every host" + otherwise);
}

}  // namespace

Routine GpuRoute::connect(std::shared_ptr<GpuAccess> access, std::optional<Error>& refusal) {
  access_ = access;
  Gpu& gpu = access->gpu;
  const int rank = topology_.rank(), ranks = topology_.size();
  Card own{gpu.uuid(), access->nccl ? access->nccl->version : 0, {}};
  access->nccl_problem.copy(own.nccl_problem, sizeof(own.nccl_problem) - 1);
  std::vector<Card> cards(ranks);
  const std::vector<std::uint64_t> sizes(ranks, sizeof(Card));
  const Buffer input(reinterpret_cast<std::byte*>(&own), sizeof(own));
  const Buffer output(reinterpret_cast<std::byte*>(cards.data()), ranks * sizeof(Card));
  host_executor_.start(allgather(topology_, sizes), input, output);
  co_await host_executor_;

  bool stages = ranks == 1 || access->wish == GpuAccess::Wish::Staging;
  if (const auto sharing = sharers(cards);
      access->wish == GpuAccess::Wish::Auto && !sharing.empty()) {
    stages = true;
    if (rank == 0) {
      std::fprintf(stderr,
                   "Rondel: %s share a GPU, which NCCL does not allow, so data goes through host "
                   "memory. select_gpu() gives each rank its own; RONDEL_TRANSPORT=mpi silences "
                   "this.\n",
                   rank_list(sharing).c_str());
    }
  }
  if (stages) {
    staging_.emplace(host_, gpu);
    path_.emplace(Path{gpu, executor_.emplace(*staging_, gpu, ranks), *staging_, false});
    co_return;
  }
  if ((refusal = nccl_refusal(cards))) co_return;

  nccl::Id id{};
  if (rank == 0) access->nccl->check(access->nccl->new_id(&id), "ncclGetUniqueId");
  exchange_.open(kAgreed, sizeof(id) / 8);
  std::memcpy(exchange_.words().data(), &id, sizeof(id));
  co_await exchange_;
  std::memcpy(&id, exchange_.words().data(), sizeof(id));

  nccl_.emplace(*access->nccl, gpu, id, rank, ranks, traffic_.nccl_bytes);
  nccl_is_open_ = true;
  Until connected([this] { return nccl_->finished(); });
  co_await connected;
  path_.emplace(Path{gpu, executor_.emplace(*nccl_, gpu, ranks), *nccl_, true});
}

Routine GpuRoute::close() {
  if (!nccl_is_open_) co_return;
  const Event last = access_->gpu.mark(access_->gpu.stream());
  Until drained([&] { return access_->gpu.has_reached(last); });
  co_await drained;
  exchange_.open(kAgreed);
  co_await exchange_;

  nccl_->finalize();
  Until finalized([this] { return nccl_->finished(); });
  co_await finalized;
  nccl_is_open_ = false;
  nccl_->destroy();
}

void GpuRoute::check() {
  if (nccl_is_open_) nccl_->finished();
}

void GpuRoute::abort(const Error& error) {
  if (!std::exchange(nccl_is_open_, false)) return;
  access_->disown_pending(error);
  nccl_->abort();
}

}  // namespace rondel
