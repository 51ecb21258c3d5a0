#include "engine/negotiation.hpp"

#include <algorithm>
#include <map>

#include "engine/messages.hpp"

namespace rondel {
namespace {

constexpr std::size_t kAbsent = ~std::size_t(0);

// The calls that are meant for each other: by rank, the place of each among that rank's entries.
using Match = std::vector<std::size_t>;

// In order of first appearance. A rank's second call with some key meets the others' second.
std::vector<Match> match(std::span<const Report> reports) {
  std::vector<Match> matches;
  std::map<std::pair<std::uint64_t, int>, std::size_t> places;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    std::map<std::uint64_t, int> seen;
    for (std::size_t entry = 0; entry < reports[rank].entries.size(); ++entry) {
      const std::uint64_t key = reports[rank].entries[entry].call.key();
      const auto [place, is_new] = places.try_emplace({key, seen[key]++}, matches.size());
      if (is_new) matches.emplace_back(reports.size(), kAbsent);
      matches[place->second][rank] = entry;
    }
  }
  return matches;
}

const Call* leave_of(const Report& report) {
  for (const Report::Entry& entry : report.entries) {
    if (entry.call.recipe.kind == Kind::Leave) return &entry.call;
  }
  return nullptr;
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
  std::vector<const Call*> leaves;
  for (const Report& report : reports) leaves.push_back(leave_of(report));

  Verdict verdict;
  bool anything_settled = false;
  std::size_t leave = kAbsent;
  for (const Match& places : match(reports)) {
    std::vector<Side> present, gone;
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      if (places[rank] != kAbsent) {
        present.push_back({reports[rank].rank, &reports[rank].entries[places[rank]].call});
      } else if (leaves[rank]) {
        gone.push_back({reports[rank].rank, leaves[rank]});
      }
    }
    if (gone.empty() && present.size() < reports.size()) continue;  // it may yet come
    anything_settled = true;
    const std::size_t mine = places[own];
    if (mine == kAbsent) continue;

    const Call& call = reports[own].entries[mine].call;
    const auto agrees = [signature = call.signature()](const Side& side) {
      return side.call->signature() == signature;
    };
    if (!gone.empty()) {
      verdict.failed.emplace_back(mine, Error(describe_departure(call, gone), Cause::Peer));
    } else if (!std::ranges::all_of(present, agrees)) {
      verdict.failed.emplace_back(mine, Error(describe_mismatch(present), Cause::Mismatch));
    } else if (call.recipe.kind == Kind::Leave) {
      leave = mine;
    } else {
      verdict.ready.push_back(mine);
    }
  }
  if (leave != kAbsent) verdict.ready.push_back(leave);  // nothing can run after it
  if (!anything_settled && std::ranges::all_of(reports, &Report::stuck)) {
    break_deadlock(reports, own, verdict);
  }
  return verdict;
}

}  // namespace rondel
