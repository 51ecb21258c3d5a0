#include "engine/gpu_route.hpp"

#include <cstdio>
#include <cstring>

#include "algorithms/algorithms.hpp"
#include "engine/diagnostics.hpp"

namespace rondel {
namespace {

struct Card {  // what each rank tells the others
  Gpu::Identity gpu;
  int host;
  int rank;          // in the world
  int nccl_version;  // 0 if it has none
  char nccl_problem[488];
};

template <class Condition>
std::vector<int> ranks_where(std::span<const Card> cards, Condition condition) {
  std::vector<int> ranks;
  for (const Card& card : cards) {
    if (condition(card)) ranks.push_back(card.rank);
  }
  return ranks;
}

// NCCL tells GPUs apart by their host and bus, so it takes two MIG slices of a card for one GPU.
bool is_same_card(const Card& one, const Card& other) {
  return one.gpu.uuid == other.gpu.uuid || (one.host == other.host && one.gpu.bus == other.gpu.bus);
}

// The ranks of the first card that has several, if any has.
std::vector<int> sharers(std::span<const Card> cards) {
  for (const Card& card : cards) {
    auto ranks = ranks_where(cards, [&](const Card& other) { return is_same_card(card, other); });
    if (ranks.size() > 1) return ranks;
  }
  return {};
}

std::optional<Error> nccl_refusal(std::span<const Card> cards) {
  const std::string otherwise = ", or set RONDEL_TRANSPORT=mpi (or tcp) to go through host memory.";
  const auto lacks = [](const Card& card) { return !card.nccl_version; };
  if (const auto lacking = std::ranges::find_if(cards, lacks); lacking != cards.end()) {
    return Error(
        rank_list(ranks_where(cards, lacks)) + " cannot use NCCL: " + lacking->nccl_problem +
        "\nInstall it with `pip install -U nvidia-nccl-cu13` (or -cu12), name a libnccl.so.2 "
        "in RONDEL_NCCL_LIBRARY" +
        otherwise);
  }
  const int first = cards[0].nccl_version;
  const auto other =
      std::ranges::find_if(cards, [&](const Card& card) { return card.nccl_version != first; });
  if (other == cards.end()) return std::nullopt;
  return Error(rank_list({cards[0].rank}) + " has NCCL " + nccl::version_text(first) + ", but " +
               rank_list({other->rank}) + " has " + nccl::version_text(other->nccl_version) +
               ".\nInstall the same one on every host" + otherwise);
}

}  // namespace

Routine GpuRoute::connect(std::shared_ptr<GpuAccess> access, std::optional<Error>& refusal) {
  access_ = access;
  Gpu& gpu = access->gpu;
  const int rank = topology_.rank(), ranks = topology_.size();
  Card own{gpu.identity(),
           topology_.host_of(rank),
           world_rank_,
           access->nccl ? access->nccl->version : 0,
           {}};
  access->nccl_problem.copy(own.nccl_problem, sizeof(own.nccl_problem) - 1);
  std::vector<Card> cards(ranks);
  const std::vector<std::uint64_t> sizes(ranks, sizeof(Card));
  const Buffer input(reinterpret_cast<std::byte*>(&own), sizeof(own));
  const Buffer output(reinterpret_cast<std::byte*>(cards.data()), ranks * sizeof(Card));
  host_executor_.start(allgather(topology_, sizes), input, output);
  co_await host_executor_;

  bool stages = ranks == 1 || access->requested == GpuAccess::GpuTransport::Staging;
  if (const auto sharing = sharers(cards);
      access->requested == GpuAccess::GpuTransport::Auto && !sharing.empty()) {
    stages = true;
    if (rank == 0) {
      std::fprintf(
          stderr,
          "Rondel: %s share a GPU, or have MIG slices of one, which NCCL does not allow. "
          "So data goes through host "
          "memory. select_gpu() gives each rank its own; RONDEL_TRANSPORT=shm, mpi or tcp silences "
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
  exchange_.open(Exchange::kAgreed, sizeof(id) / 8);
  std::memcpy(exchange_.words().data(), &id, sizeof(id));
  co_await exchange_;
  std::memcpy(&id, exchange_.words().data(), sizeof(id));

  nccl_.emplace(*access->nccl, gpu, id, rank, ranks, may_block_, traffic_.nccl_bytes);
  nccl_is_open_ = true;
  Until connected([this] { return nccl_->finished(); });
  co_await connected;
  path_.emplace(Path{gpu, executor_.emplace(*nccl_, gpu, ranks), *nccl_, true});
}

Routine GpuRoute::close(std::uint64_t group) {
  if (nccl_is_open_) co_await close_nccl(group);
  if (access_) access_->watch.forget(group);
}

Routine GpuRoute::close_nccl(std::uint64_t group) {
  const Event last = access_->gpu.mark(access_->gpu.stream());
  Until drained([&] { return access_->gpu.has_reached(last); });
  co_await drained;
  exchange_.open(Exchange::kAgreed, 1);
  exchange_.words()[0] = access_->watch.has_graph(group);
  co_await exchange_;
  // NCCL would wait until the graphs that use the communicator are destroyed. So it stays open.
  if (exchange_.words()[0]) {
    nccl_is_open_ = false;
    co_return;
  }

  nccl_->finalize();
  Until finalized([this] { return nccl_->finished(); });
  co_await finalized;
  nccl_is_open_ = false;
  nccl_->destroy();
}

void GpuRoute::check() {
  if (nccl_is_open_) nccl_->finished();
}

}  // namespace rondel
