#include "transport/host.hpp"

#include <bit>

#include "transport/shm.hpp"

namespace rondel {
namespace {

bool spans_hosts(const Topology& topology) {
  return topology.host_count() > 1 || topology.servers() > 0;
}

// A rank has a channel to every other on its host, so cells shrink as the host fills up.
std::size_t chunk_bytes(const Topology& topology) {
  const std::size_t share = (512 << 10) / std::bit_ceil(unsigned(topology.fullest_host_size()));
  // Over TCP, MPI sends up to 64 KiB at once. More needs a handshake, which queues behind data.
  const std::size_t most = spans_hosts(topology) ? 60 << 10 : 128 << 10;
  return std::max(std::clamp<std::size_t>(share, 32 << 10, most), exchange_capacity(topology));
}

Pace pace_of(const Topology& topology, const Wiring& wiring) {
  if (spans_hosts(topology)) return {chunk_bytes(topology), 8};
  // On loopback the time goes on system calls, and no cell of shared memory limits a message.
  const bool is_loopback = !wiring.channels && wiring.network_rings;
  return {std::max<std::size_t>(is_loopback ? 512 << 10 : 0, chunk_bytes(topology)), 2};
}

// Offers no collective, so the engine runs its own schedules.
class NoVendor final : public Vendor {
  bool has(Kind, DType, KernelOp) const override { return false; }
  std::size_t most_bytes() const override { return 1 << 30; }
  void start(std::span<const Call>) override {}
  bool finished() override { return true; }
};

}  // namespace

std::size_t exchange_capacity(const Topology& topology) {
  const std::size_t one_word_each = (8 * std::size_t(topology.size()) + 127) / 128 * 128;
  return std::max<std::size_t>(8 << 10, one_word_each) + 128;
}

std::size_t HostTransport::channel_bytes(const Topology& topology) {
  const int ranks = topology.local_size();
  return ShmLink::memory_bytes(ranks) + Cells::memory_bytes(ranks, chunk_bytes(topology));
}

HostTransport::HostTransport(const Topology& topology, Wiring wiring, Doorbell* doorbells,
                             const Windows& windows, Device& cpu, Traffic& traffic)
    : topology_(topology),
      wiring_(std::move(wiring)),
      doorbells_(doorbells),
      windows_(windows),
      cpu_(cpu),
      traffic_(traffic),
      pace_(pace_of(topology, wiring_)),
      links_(topology.size() + topology.servers()) {}

Link& HostTransport::link(int peer) {
  std::unique_ptr<Link>& link = links_[peer];
  if (link) return *link;
  const bool is_server = peer >= topology_.size();
  if (!is_server && wiring_.channels && topology_.is_local(peer)) {
    const ShmLink::Ends ends{topology_.local_rank_of(topology_.rank()),
                             topology_.local_rank_of(peer), topology_.local_size()};
    std::byte* const memory = wiring_.channels->data() + wiring_.offset;
    if (!cells_)
      cells_.emplace(memory + ShmLink::memory_bytes(ends.ranks), pace_.chunk_bytes, ends.own,
                     wiring_.nodes);
    link = std::make_unique<ShmLink>(memory, *cells_, windows_, ends,
                                     doorbells_[wiring_.doorbells[ends.peer]], cpu_,
                                     traffic_.shm_bytes);
  } else {
    const LinkSetup setup{cpu_, traffic_.network_bytes, exchange_capacity(topology_)};
    link = is_server ? wiring_.servers->link(peer, setup)
                     : wiring_.network->link(wiring_.network_ranks[peer], setup);
    network_links_.push_back(link.get());
  }
  return *link;
}

Vendor& HostTransport::vendor() {
  static NoVendor* const none = new NoVendor;  // never destroyed: threads may outlive main()
  Vendor* const own = wiring_.network ? wiring_.network->vendor() : nullptr;
  return own ? *own : *none;
}

bool HostTransport::uses_network() const {
  return topology_.size() > 1 && (!wiring_.channels || spans_hosts(topology_));
}

bool HostTransport::listen() {
  bool has_news = false;
  for (Link* link : network_links_) has_news |= link->listen();
  return has_news;
}

void HostTransport::check() const {
  if (wiring_.network) wiring_.network->check();
}

void HostTransport::poke() {
  if (needs_polling()) wiring_.network->poke(wiring_.network_ranks[topology_.rank()]);
}

}  // namespace rondel
