// A set of ranks that communicate, with its own links and its own queue of operations.
//
// Agreement is optimistic. A rank offers its oldest operation, and in the usual case all have
// offered the same one. Otherwise they negotiate: each reports all that it has pending, and all run
// what is pending everywhere, fail what cannot work, and try again later with the rest.
#pragma once

#include <deque>

#include "engine/collectives.hpp"
#include "engine/members.hpp"
#include "engine/report.hpp"
#include "engine/status.hpp"
#include "engine/trace.hpp"
#include "transport/host.hpp"

namespace rondel {

// What the groups of one engine share.
struct EngineShared {
  Doorbell* doorbells;  // of all ranks on this host
  Cpu& cpu;
  Windows windows{};
  Tuning tuning{};
  bool is_awaited = false;  // by some thread of the program, whose rank's cores are thus free
  Traffic traffic{};
  Counters counters{};
  LaunchToken token{};
  bool is_one_group_busy = false;  // so a call to NCCL that blocks holds up no other
  Trace trace{};
  std::vector<std::shared_ptr<Operation>> finished{};  // for the engine to announce
};

class Group {
 public:
  Group(Topology topology, GroupMembers members, Wiring wiring, EngineShared& shared);

  const Topology& topology() const { return topology_; }
  const std::vector<int>& ranks() const { return members_.ranks; }
  std::uint64_t id() const { return members_.id; }
  bool is_busy() const { return !pending_.empty(); }
  // All ranks have left it, and it has failed whatever came later.
  bool is_closed() const { return is_closed_; }
  bool needs_poking() const { return transport_.needs_polling(); }
  // For an idle group: lets MPI send what it has queued, and looks for NCCL's errors and lost
  // ranks.
  void poke();
  bool listen() { return transport_.listen(); }

  // If it gives up with the operation offered, the group stands still until that is accepted.
  bool try_at_once(Operation& operation, bool may_spin);
  void accept(std::shared_ptr<Operation> operation);
  // Whether it got anywhere.
  bool advance();
  // How long it can go without a look if no doorbell rings, given how long nothing has happened.
  Clock::duration patience(Clock::duration idle) const;
  // `now` is by the watchdog's clock. The keys are left out unless it is to be `whole`.
  Status::Queue status(double now, bool whole);
  // Fails all that is pending. The group is of no use afterwards.
  void abandon(const Error& error);
  // Hands over its NCCL communicator, if that is open, for the caller to abort.
  Nccl* give_up_nccl() { return gpus_.give_up_nccl(); }

 private:
  Routine take_turn(std::shared_ptr<Operation> operation);
  void retire(std::shared_ptr<Operation> operation);
  void fail(std::shared_ptr<Operation> operation, const Error& error);
  Routine negotiate();
  Report report();
  void settle(std::span<const Report> reports);
  bool choose_sends(std::span<const Report> reports);

  const Topology topology_;
  const GroupMembers members_;
  EngineShared& shared_;
  HostTransport transport_;
  Exchange exchange_;
  Executor executor_;
  GpuRoute gpus_;
  const Context context_;

  std::deque<std::shared_ptr<Operation>> pending_;
  Counts counts_;
  std::uint64_t sequence_ = 0;
  bool is_closed_ = false, is_reserved_ = false;
  std::optional<Routine> turn_;
  bool turn_is_large_ = false, turn_is_vendors_ = false, is_negotiating_ = false,
       has_had_probes_ = false;

  bool any_deferred_ = false;
  Clock::duration back_off_{};
  Clock::time_point retry_at_;
  std::optional<Clock::time_point> stuck_since_;
};

}  // namespace rondel
