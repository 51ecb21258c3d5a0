#include "engine/group.hpp"

#include <numeric>
#include <thread>

#include "algorithms/algorithms.hpp"
#include "device/instructions.hpp"
#include "engine/callers.hpp"
#include "engine/join.hpp"
#include "engine/negotiation.hpp"
#include "engine/opening.hpp"

namespace rondel {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kLeastBackOff = 100us, kMostBackOff = 20ms;
// Another thread may be about to make the call that the other ranks wait for.
constexpr Clock::duration kDeadlockGrace = 2s;

Error removal() { return Error("the process set was removed before the operation could run"); }

bool is_spent_probe(const std::shared_ptr<Operation>& operation) {
  return operation->choice && operation->choice->is_made;
}

}  // namespace

Group::Group(Topology topology, GroupMembers members, Wiring wiring, EngineShared& shared)
    : topology_(std::move(topology).following(shared.tuning)),
      members_(std::move(members)),
      shared_(shared),
      transport_(topology_, std::move(wiring), shared.doorbells, shared.windows, shared.cpu,
                 shared.traffic),
      exchange_(topology_, transport_, shared.cpu, shared.counters.exchanges),
      executor_(transport_, shared.cpu, topology_.size() + topology_.servers()),
      gpus_(topology_, members_.ranks[topology_.rank()], transport_, exchange_, executor_,
            shared.is_one_group_busy, shared.traffic),
      context_{topology_,         exchange_,   {shared.cpu, executor_, transport_.vendor(), false},
               shared.cpu,        transport_,  gpus_,
               shared.token,      members_.id, shared.counters,
               shared.trace.is_on} {}

bool Group::try_at_once(Operation& operation, bool may_spin) {
  // These take some 20 us, with the GIL held.
  const int most_looks = !may_spin ? 8 : transport_.uses_network() ? 80 : 400;
  if (!pending_.empty() || turn_ || is_reserved_ || is_closed_ || transport_.needs_polling() ||
      !rides(operation, context_))
    return false;
  operation.call.number = operation.call.name ? 0 : counts_.calls++;
  open_exchange(operation, context_);
  for (int looks = 0; looks < most_looks; ++looks, may_spin ? relax() : std::this_thread::yield()) {
    if (exchange_.advance() != Progress::Done) continue;
    if (!exchange_.agreed()) break;
    read_exchange(operation, context_, true);
    ++shared_.counters.operations;
    ++sequence_;
    return true;
  }
  is_reserved_ = operation.is_offered = true;
  return false;
}

void Group::accept(std::shared_ptr<Operation> operation) {
  if (operation->is_offered) {
    is_reserved_ = false;
    return pending_.push_front(std::move(operation));
  }
  Call& call = operation->call;
  if (shared_.trace.is_on || call.spec.kind == Kind::Join) operation->accepted = Clock::now();
  if (!call.name && call.shares_count()) call.number = counts_.calls++;
  has_had_probes_ |= call.is_probe;
  if (call.spec.kind == Kind::Barrier && !call.shares_count()) call.number = counts_.barriers++;
  if (any_deferred_) {
    // It must not overtake an earlier call with its key, nor leave any behind a join or a shutdown.
    operation->deferred = std::ranges::any_of(pending_, [&, key = call.key()](const auto& earlier) {
      return earlier->deferred && (earlier->call.key() == key || call.spec.comes_last());
    });
    retry_at_ = {};
  }
  pending_.push_back(std::move(operation));
  back_off_ = {};
  stuck_since_.reset();
  if (is_closed_) abandon(removal());
}

bool Group::advance() {
  // An offer that a probe has made stays open, and leads to a negotiation some day.
  if (has_had_probes_ && !is_negotiating_) std::erase_if(pending_, is_spent_probe);
  if (!turn_) {
    if (pending_.empty() || is_reserved_) return false;
    auto next = std::ranges::find(pending_, false, &Operation::deferred);
    if (next == pending_.end()) {
      if (Clock::now() < retry_at_) return false;
      next = pending_.begin();
    }
    turn_is_vendors_ = (*next)->call.spec.algorithm == CollectiveSpec::kVendor;
    turn_is_large_ = (*next)->output.bytes() >= Cpu::kLeastTeamBytes;
    turn_.emplace(take_turn(*next));
  }
  shared_.cpu.use_team(shared_.is_awaited && turn_is_large_);
  const Progress progress = turn_->advance();
  if (progress == Progress::Done) turn_.reset();
  if (progress == Progress::None) {  // a peer may be lost, or stuck behind an error
    transport_.check();
    gpus_.check();
  }
  return progress != Progress::None;
}

Clock::duration Group::patience(Clock::duration idle) const {
  if (pending_.empty() || is_reserved_) return Clock::duration::max();
  if (!turn_) return retry_at_ - Clock::now();
  // Only shared memory and TCP ring the doorbell.
  if (!transport_.needs_polling() && !turn_is_vendors_ && !gpus_.is_used())
    return Clock::duration::max();
  return std::clamp<Clock::duration>(idle / 8, 20us, 5ms);
}

void Group::poke() {
  transport_.poke();
  transport_.check();
  gpus_.check();
}

Status::Queue Group::status(double now, bool whole) {
  constexpr std::size_t kMostWaits = 16;
  constexpr double kLongestPause = 5;  // between the polls of a program that is waiting
  Status::Queue queue{members_.id, sequence_};
  if (whole && members_.id != 0 && members_.ranks.size() == 2) queue.ranks = members_.ranks;
  for (const std::shared_ptr<Operation>& entry : pending_) {
    if (is_spent_probe(entry)) continue;
    const Call& call = entry->call;
    const std::shared_ptr<Operation>& operation = entry->choice ? entry->choice->receive : entry;
    if (whole) queue.keys.push_back(call.key());
    queue.has_joined |= call.spec.kind == Kind::Join;
    queue.has_left |= call.spec.kind == Kind::Leave;
    const bool blocks = operation->awaited.load(std::memory_order_relaxed);
    if (operation->polled.exchange(false, std::memory_order_relaxed) || blocks) {
      operation->wanted_since = operation->wanted_since.value_or(now);
      operation->wanted_until = now;
    } else if (now - operation->wanted_until > kLongestPause) {
      operation->wanted_since.reset();
    }
    if (!operation->wanted_since) continue;
    const double seconds = operation->wanted_until - *operation->wanted_since;
    if (!blocks && queue.waits.size() >= kMostWaits) continue;
    const double limit = operation->limit.load(std::memory_order_relaxed);
    queue.add_wait({call, seconds, blocks, operation->is_running, limit});
  }
  return queue;
}

void Group::abandon(const Error& error) {
  for (std::shared_ptr<Operation>& operation : std::exchange(pending_, {}))
    fail(std::move(operation), error);
}

void Group::fail(std::shared_ptr<Operation> operation, const Error& error) {
  if (const std::shared_ptr<Choice> choice = operation->choice) {
    if (--choice->probes_left > 0 || std::exchange(choice->is_made, true)) return;
    operation = choice->receive;
  }
  operation->error = error;
  operation->is_cut_short = operation->is_running;
  if (operation->is_cut_short) {
    shared_.windows.withdraw(operation->input.all());
    shared_.windows.withdraw(operation->output.all());
  }
  shared_.finished.push_back(std::move(operation));
}

Routine Group::take_turn(std::shared_ptr<Operation> operation) {
  co_await perform(*operation, context_);
  if (!exchange_.agreed()) {
    is_negotiating_ = true;
    co_await negotiate();
    is_negotiating_ = false;
    co_return;
  }
  retire(std::move(operation));
}

void Group::retire(std::shared_ptr<Operation> operation) {
  pending_.erase(std::ranges::find(pending_, operation));
  any_deferred_ = any_deferred_ && !pending_.empty();
  ++shared_.counters.operations;
  ++sequence_;
  stuck_since_.reset();
  if (shared_.trace.is_on && operation->agreed != Clock::time_point()) {
    shared_.trace.spans.push_back({operation->call, members_.id, sequence_, operation->is_proxy,
                                   operation->accepted, operation->offered, operation->agreed,
                                   Clock::now(),
                                   operation->awaited_since.load(std::memory_order_relaxed)});
  }
  const Kind kind = operation->call.spec.kind;
  shared_.finished.push_back(std::move(operation));
  if (kind == Kind::Join) counts_ = {};
  if (kind == Kind::Leave) {
    is_closed_ = true;
    abandon(removal());
  }
}

Routine Group::negotiate() {
  ++shared_.counters.negotiations;
  std::vector<std::byte> own = report().encode();
  exchange_.open(Exchange::kNegotiation, topology_.size());
  exchange_.words()[topology_.rank()] = own.size();
  co_await exchange_;
  if (!exchange_.agreed()) throw Error("ranks have lost step with each other");

  const std::vector<std::uint64_t> lengths(exchange_.words().begin(), exchange_.words().end());
  std::vector<std::byte> all(std::reduce(lengths.begin(), lengths.end()));
  const Buffer input(own.data(), own.size()), output(all.data(), all.size());
  executor_.start(allgather(topology_, lengths), input, output);
  co_await executor_;

  std::vector<Report> reports;
  for (const Block& block : consecutive(lengths)) {
    reports.push_back(Report::decode(std::span(all).subspan(block.output, block.count)));
  }
  settle(reports);
}

Report Group::report() {
  Report report{members_.ranks[topology_.rank()], false, counts_, {}};
  bool blocked = false;
  for (const std::shared_ptr<Operation>& operation : pending_) {
    const bool awaited = operation->awaited.load(std::memory_order_relaxed) &&
                         operation->call.spec.kind != Kind::Leave;
    report.entries.push_back({operation->call, awaited});
    blocked |= awaited;
  }
  blocked = blocked && Callers::all_are_blocked();
  const Clock::time_point now = Clock::now();
  stuck_since_ = blocked ? std::optional(stuck_since_.value_or(now)) : std::nullopt;
  report.stuck = blocked && now - *stuck_since_ >= kDeadlockGrace;
  return report;
}

// Operations that came in after the report was made lie behind those that it lists.
void Group::settle(std::span<const Report> reports) {
  Verdict verdict = resolve(reports, topology_.rank());
  std::deque<std::shared_ptr<Operation>> kept;
  const auto own_join = std::ranges::find(
      pending_, Kind::Join, [](const auto& operation) { return operation->call.spec.kind; });
  Operation* const join = own_join == pending_.end() ? nullptr : own_join->get();
  if (join && verdict.calls_missed > 0) {
    join->calls_missed += verdict.calls_missed;
    join->wanted_since.reset();  // the others are getting on
  }
  for (const auto& [ready, absent] : verdict.ready) {
    const std::size_t* entry = std::get_if<std::size_t>(&ready);
    kept.push_back(entry ? std::move(pending_[*entry])
                         : proxy_for(*std::get<const Call*>(ready), *join));
    kept.back()->deferred = false;
    kept.back()->absent = absent;
  }
  const bool has_chosen = has_had_probes_ && choose_sends(reports);
  for (const auto& [entry, error] : verdict.failed) {
    const bool was_probe = reports[topology_.rank()].entries[entry].call.is_probe;
    if (was_probe && !pending_[entry]->choice) continue;  // It has found its send just in time.
    fail(std::move(pending_[entry]), error);
    stuck_since_.reset();
  }
  const bool news = has_chosen || pending_.size() > reports[topology_.rank()].entries.size();
  for (std::shared_ptr<Operation>& operation : pending_) {
    if (!operation) continue;
    operation->deferred = any_deferred_ = true;
    kept.push_back(std::move(operation));
  }
  pending_ = std::move(kept);

  if (verdict.counts) {
    counts_ = {std::max(counts_.calls, verdict.counts->calls),
               std::max(counts_.barriers, verdict.counts->barriers)};
  }
  back_off_ = std::clamp(2 * back_off_, kLeastBackOff, kMostBackOff);
  retry_at_ = Clock::now() + (news || !verdict.ready.empty() ? Clock::duration() : back_off_);
}

// A receive takes the place of its probe, if the other rank has a send that no receive matches.
bool Group::choose_sends(std::span<const Report> reports) {
  const std::vector<Report::Entry>& own = reports[topology_.rank()].entries;
  std::map<std::uint64_t, int> unmatched;
  for (const Report::Entry& entry : reports[1 - topology_.rank()].entries)
    ++unmatched[entry.call.key()];
  for (const Report::Entry& entry : own) --unmatched[entry.call.key()];
  bool has_chosen = false;
  for (std::size_t entry = 0; entry < own.size(); ++entry) {
    if (!own[entry].call.is_probe || is_spent_probe(pending_[entry])) continue;
    if (unmatched[own[entry].call.wanted_key()]-- <= 0) continue;
    const std::shared_ptr<Operation> probe = pending_[entry];
    has_chosen = probe->choice->is_made = true;
    Operation& receive = *(pending_[entry] = probe->choice->receive);
    receive.call = probe->call;
    receive.call.is_probe = false;
    receive.accepted = probe->accepted;
    receive.source = members_.ranks[receive.call.spec.root];
  }
  return has_chosen;
}

}  // namespace rondel
