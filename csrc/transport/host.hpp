// The transport for host memory: shared memory to ranks on this host, and the network to all
// others.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "algorithms/topology.hpp"
#include "device/device.hpp"
#include "transport/cells.hpp"
#include "transport/doorbell.hpp"
#include "transport/network.hpp"
#include "transport/shared_memory.hpp"
#include "transport/transport.hpp"
#include "transport/windows.hpp"

namespace rondel {

// How one process set's ranks reach each other. Python does the cold work that fills it in.
struct Wiring {
  std::shared_ptr<SharedMemory> channels;  // null if this rank uses no shared memory
  std::size_t offset = 0;                  // of the set's own channels within that memory
  std::vector<int> doorbells;              // by local rank in the set, that rank's doorbell
  std::vector<int> nodes;                  // likewise, its memory node, or -1
  std::shared_ptr<Network> network;        // null in a world of one
  std::vector<int> network_ranks;          // by group rank; all pairs of ranks share one network
  std::shared_ptr<Network> servers;        // spans the ranks, and then any summation servers
  bool network_rings = false;              // the engine fills this in
};

struct Traffic {
  std::uint64_t shm_bytes = 0, network_bytes = 0, nccl_bytes = 0;
};

// The room in a signature's message, for its header, its words and a small payload.
std::size_t exchange_capacity(const Topology& topology);

class HostTransport final : public Transport {
 public:
  static std::size_t channel_bytes(const Topology& topology);

  HostTransport(const Topology& topology, Wiring wiring, Doorbell* doorbells,
                const Windows& windows, Device& cpu, Traffic& traffic);

  Link& link(int peer) override;
  Pace pace() const override { return pace_; }
  Vendor& vendor();

  // Returns null unless the data lies in a window, and the group's local ranks share memory.
  const Window* window_of(Range data) const {
    return wiring_.channels ? windows_.holding(data) : nullptr;
  }
  // Returns the place of such data in a local rank's slice of the window.
  std::byte* at_peer(Range data, int peer) const {
    const int in_world = wiring_.doorbells[topology_.local_rank_of(peer)];
    return window_of(data)->at_peer(data.head().data(), in_world);
  }

  bool uses_network() const;
  // MPI rings no doorbell, so a rank that waits for it has to look again and again.
  bool needs_polling() const { return uses_network() && !wiring_.network_rings; }
  // See `Link::listen`.
  bool listen();
  // Throws if a rank is lost, even one that this rank reaches only through shared memory.
  void check() const;
  // A network may call a send complete while it still sits in a queue that only its calls drain.
  void poke();

 private:
  const Topology& topology_;
  Wiring wiring_;
  Doorbell* doorbells_;
  const Windows& windows_;
  Device& cpu_;
  Traffic& traffic_;
  Pace pace_;
  std::optional<Cells> cells_;
  std::vector<std::unique_ptr<Link>> links_;  // made at first use
  std::vector<Link*> network_links_;
};

}  // namespace rondel
