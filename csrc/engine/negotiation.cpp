#include "engine/negotiation.hpp"

#include <algorithm>
#include <map>

#include "engine/diagnostics.hpp"

namespace rondel {
namespace {

constexpr std::size_t kAbsent = ~std::size_t(0);

// The calls that are meant for each other: their ranks in order, each with the index of its entry.
using Match = std::vector<std::pair<std::size_t, std::size_t>>;

// Returns the matches in order of first appearance. A rank's second call with some key meets the
// other ranks' second.
std::vector<Match> match(std::span<const Report> reports) {
  std::vector<Match> matches;
  std::map<std::pair<std::uint64_t, int>, std::size_t> places;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    std::map<std::uint64_t, int> seen;
    for (std::size_t entry = 0; entry < reports[rank].entries.size(); ++entry) {
      const std::uint64_t key = reports[rank].entries[entry].call.key();
      const auto [place, is_new] = places.try_emplace({key, seen[key]++}, matches.size());
      if (is_new) matches.emplace_back();
      matches[place->second].emplace_back(rank, entry);
    }
  }
  return matches;
}

// Returns each rank's call of that kind, or null where it has none.
std::vector<const Call*> calls_of(Kind kind, std::span<const Report> reports) {
  std::vector<const Call*> calls(reports.size());
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    for (const Report::Entry& entry : reports[rank].entries) {
      if (entry.call.spec.kind == kind) calls[rank] = &entry.call;
    }
  }
  return calls;
}

// Returns the error that stops a call which every rank has either made or never will make.
std::optional<Error> obstacle(std::span<const Side> present, std::span<const Side> joined,
                              std::span<const Side> gone, const Call& call) {
  if (!gone.empty()) {
    return Error(describe_departure(call, gone), Cause::Peer,
                 MissingPeer{gone[0].rank, gone[0].call->exit_status});
  }
  const auto serves = [&](const Side& side) {
    return call.spec.despite_join && !call.is_captured && (side.call->on_gpu || !call.on_gpu);
  };
  if (!std::ranges::all_of(joined, serves)) {
    return Error(describe_join_refusal(call, joined), Cause::Mismatch);
  }
  const auto agrees = [signature = call.signature()](const Side& side) {
    return side.call->signature() == signature;
  };
  if (std::ranges::all_of(present, agrees)) return std::nullopt;
  return Error(describe_mismatch(present), Cause::Mismatch);
}

void break_deadlock(std::span<const Report> reports, int own, Verdict& verdict) {
  std::vector<Side> sides;
  Counts most;
  for (const Report& report : reports) {
    const auto blocked = std::ranges::find(report.entries, true, &Report::Entry::awaited);
    sides.push_back({report.rank, &blocked->call});
    most = {std::max(most.calls, report.counts.calls),
            std::max(most.barriers, report.counts.barriers)};
  }
  const Error error(describe_deadlock(sides), Cause::Mismatch);
  const std::vector<Report::Entry>& entries = reports[own].entries;
  for (std::size_t entry = 0; entry < entries.size(); ++entry) {
    // Left pending, any of these could pair with a call that the others make much later.
    verdict.failed.emplace_back(entry, error);
  }
  verdict.counts = most;
}

}  // namespace

Verdict resolve(std::span<const Report> reports, int own) {
  const std::vector<const Call*> leaves = calls_of(Kind::Leave, reports);
  const std::vector<const Call*> joins = calls_of(Kind::Join, reports);

  Verdict verdict;
  bool anything_settled = false;
  std::vector<Verdict::Ready> last;
  const auto count_of = [&](const auto& calls) {
    return reports.size() - std::ranges::count(calls, nullptr);
  };
  const std::size_t leaving = count_of(leaves);
  std::size_t joining = 0;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) joining += joins[rank] && !leaves[rank];
  for (const Match& places : match(reports)) {
    // Ranks may all have different calls, so most must be settled without a pass over the ranks.
    std::vector<Side> present, joined, gone;
    std::size_t mine = kAbsent, absent_leaving = leaving, absent_joining = joining;
    for (const auto& [rank, entry] : places) {
      present.push_back({reports[rank].rank, &reports[rank].entries[entry].call});
      if (int(rank) == own) mine = entry;
      absent_leaving -= leaves[rank] != nullptr;
      absent_joining -= joins[rank] && !leaves[rank];
    }
    const Call& call = mine == kAbsent ? *present[0].call : reports[own].entries[mine].call;
    if (call.spec.comes_last()) absent_joining = 0;  // those ranks can still make it
    if (absent_leaving == 0 && present.size() + absent_joining < reports.size())
      continue;  // it may yet come
    anything_settled = true;
    if (absent_leaving > 0 && mine == kAbsent) {
      ++verdict.calls_missed;
      continue;
    }
    auto next = places.begin();
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      if (next != places.end() && next->first == rank) {
        ++next;
      } else if (leaves[rank]) {
        gone.push_back({reports[rank].rank, leaves[rank]});
      } else if (joins[rank] && absent_joining > 0) {
        joined.push_back({reports[rank].rank, joins[rank]});
      }
    }

    std::optional<Error> error = obstacle(present, joined, gone, call);
    const int absent = joined.empty() || joined[0].call->spec.gives_zeros ? 0 : int(joined.size());
    if (mine == kAbsent) {
      ++verdict.calls_missed;
      if (!error) verdict.ready.push_back({&call, absent});
    } else if (error) {
      verdict.failed.emplace_back(mine, std::move(*error));
    } else if (call.spec.comes_last()) {
      last.push_back({mine});
    } else {
      verdict.ready.push_back({mine, absent});
    }
  }
  verdict.ready.insert(verdict.ready.end(), last.begin(), last.end());
  if (!anything_settled && std::ranges::all_of(reports, &Report::stuck)) {
    break_deadlock(reports, own, verdict);
  }
  return verdict;
}

}  // namespace rondel
