#include "engine/group.hpp"

#include <numeric>

#include "algorithms/algorithms.hpp"
#include "engine/negotiation.hpp"

namespace rondel {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t kNegotiation = 0;  // in place of a signature
constexpr Clock::duration kLeastBackOff = 100us, kMostBackOff = 20ms;
// Another thread may be about to make the call that the other ranks wait for.
constexpr Clock::duration kDeadlockGrace = 2s;

}  // namespace

Group::Group(Topology topology, int world_rank, Wiring wiring, Commons& commons)
    : topology_(std::move(topology)),
      world_rank_(world_rank),
      commons_(commons),
      transport_(topology_, std::move(wiring), commons.bells, commons.cpu, commons.traffic),
      exchange_(topology_, transport_, commons.cpu),
      executor_(transport_, commons.cpu, topology_.size()),
      gpus_(topology_, transport_, exchange_, executor_, commons.traffic),
      context_{topology_,
               exchange_,
               {commons.cpu, executor_, transport_.vendor(), false},
               gpus_,
               commons.counters} {}

void Group::accept(std::shared_ptr<Operation> operation) {
  Call& call = operation->call;
  if (!call.name && call.shares_count()) call.number = counts_.calls++;
  if (call.recipe.kind == Kind::Barrier) call.number = counts_.barriers++;
  if (any_deferred_) {
    // It must not overtake an earlier call with its key, and nothing may be left behind a shutdown.
    operation->deferred = std::ranges::any_of(pending_, [&, key = call.key()](const auto& earlier) {
      return earlier->deferred && (earlier->call.key() == key || call.recipe.kind == Kind::Leave);
    });
    retry_at_ = {};
  }
  pending_.push_back(std::move(operation));
  back_off_ = {};
  stuck_since_.reset();
}

bool Group::advance() {
  if (!turn_) {
    if (pending_.empty()) return false;
    auto next = std::ranges::find(pending_, false, &Operation::deferred);
    if (next == pending_.end()) {
      if (Clock::now() < retry_at_) return false;
      next = pending_.begin();
    }
    turn_is_vendors_ = (*next)->call.recipe.algorithm == Recipe::kVendor;
    turn_.emplace(take_turn(*next));
  }
  const Progress progress = turn_->advance();
  if (progress == Progress::Done) turn_.reset();
  if (progress == Progress::None) gpus_.check();  // a peer may be stuck behind the error
  return progress != Progress::None;
}

Clock::duration Group::patience(Clock::duration idle) const {
  if (pending_.empty()) return Clock::duration::max();
  if (!turn_) return retry_at_ - Clock::now();
  // Only shared memory rings the bell.
  if (!transport_.needs_polling() && !turn_is_vendors_ && !gpus_.is_used())
    return Clock::duration::max();
  return std::clamp<Clock::duration>(idle / 8, 20us, 5ms);
}

void Group::poke() {
  transport_.poke();
  gpus_.check();
}

void Group::abandon(const Error& error) {
  gpus_.abort(error);
  for (std::shared_ptr<Operation>& operation : std::exchange(pending_, {})) {
    operation->error = error;
    commons_.finished.push_back(std::move(operation));
  }
}

Routine Group::take_turn(std::shared_ptr<Operation> operation) {
  co_await perform(*operation, context_);
  if (!exchange_.agreed()) {
    co_await negotiate();
    co_return;
  }
  pending_.erase(std::ranges::find(pending_, operation));
  any_deferred_ = any_deferred_ && !pending_.empty();
  commons_.finished.push_back(std::move(operation));
  ++commons_.counters.operations;
  stuck_since_.reset();
}

Routine Group::negotiate() {
  ++commons_.counters.negotiations;
  std::vector<std::byte> own = report().encode();
  exchange_.open(kNegotiation, topology_.size());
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
  Report report{world_rank_, false, counts_, {}};
  bool blocked = false;
  for (const std::shared_ptr<Operation>& operation : pending_) {
    const bool awaited = operation->awaited.load(std::memory_order_relaxed) &&
                         operation->call.recipe.kind != Kind::Leave;
    report.entries.push_back({operation->call, awaited});
    blocked |= awaited;
  }
  const Clock::time_point now = Clock::now();
  stuck_since_ = blocked ? std::optional(stuck_since_.value_or(now)) : std::nullopt;
  report.stuck = blocked && now - *stuck_since_ >= kDeadlockGrace;
  return report;
}

// Operations that came in after the report was made lie behind those that it lists.
void Group::settle(std::span<const Report> reports) {
  Verdict verdict = resolve(reports, topology_.rank());
  std::deque<std::shared_ptr<Operation>> kept;
  for (const std::size_t entry : verdict.ready) {
    pending_[entry]->deferred = false;
    kept.push_back(std::move(pending_[entry]));
  }
  for (auto& [entry, error] : verdict.failed) {
    pending_[entry]->error = std::move(error);
    commons_.finished.push_back(std::move(pending_[entry]));
    stuck_since_.reset();
  }
  const bool news = pending_.size() > reports[topology_.rank()].entries.size();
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

}  // namespace rondel
