#include "engine/diagnostics.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <functional>
#include <map>

namespace rondel {
namespace {

constexpr std::size_t kMostRows = 6, kMostRuns = 8;

using Describe = std::function<std::string(const Call&)>;

std::string number(double value) {
  char text[32];
  for (const int digits : {6, 17}) {
    std::snprintf(text, sizeof(text), "%.*g", digits, value);
    if (std::strtod(text, nullptr) == value) break;
  }
  return text;
}

std::string kind(const Call& call) { return std::string(name_of(call.spec.kind)); }

std::string title(const Call& call) {
  if (call.is_probe) return "the message " + *call.name + ", or any other rank's";
  if (call.spec.kind == Kind::Transfer) return "the message " + call.name.value_or("");
  if (call.name) return kind(call) + " \"" + *call.name + "\"";
  if (!call.shares_count()) return kind(call);
  return kind(call) + " (unnamed call " + std::to_string(call.number + 1) + ")";
}

std::string shape(const Call& call) {
  std::string text = "[";
  for (std::size_t axis = 0; axis < call.shape.size(); ++axis) {
    text += axis > 0 ? ", " : "";
    text += axis == 0 && call.rows_may_differ() ? "*" : std::to_string(call.shape[axis]);
  }
  return text + "]";
}

std::string tensor(const Call& call) {
  return call.manifest || !call.spec.carries_data() ? "" : call.spec.dtype + (" " + shape(call));
}

std::string site(const Call& call) { return call.site ? *call.site : ""; }

std::string where(const Call& call) { return site(call).empty() ? "" : " at " + site(call); }

std::string ranks_of(std::span<const Side> sides) {
  std::vector<int> ranks;
  for (const Side& side : sides) ranks.push_back(side.rank);
  return rank_list(ranks);
}

// One line for each set of ranks that have the same to say, in columns.
std::string table(std::span<const Side> sides, const Describe& describe) {
  struct Row {
    std::array<std::string, 3> cells;
    std::vector<int> ranks;
  };
  std::vector<Row> rows;
  std::map<std::array<std::string, 3>, std::size_t> places;
  for (const Side& side : sides) {
    const std::array<std::string, 3> cells{"", describe(*side.call) + side.note, site(*side.call)};
    const auto [place, is_new] = places.try_emplace(cells, rows.size());
    if (is_new) rows.push_back({cells, {}});
    rows[place->second].ranks.push_back(side.rank);
  }
  const std::size_t hidden = rows.size() - std::min(rows.size(), kMostRows);
  rows.resize(rows.size() - hidden);
  std::array<std::size_t, 2> widths{};
  for (Row& row : rows) {
    row.cells[0] = rank_list(row.ranks);
    for (const int i : {0, 1}) widths[i] = std::max(widths[i], row.cells[i].size());
  }
  std::string text;
  for (Row& row : rows) {
    for (const int i : {0, 1}) row.cells[i].resize(widths[i] + 2, ' ');
    text += "  " + row.cells[0] + row.cells[1] + row.cells[2];
    text.erase(text.find_last_not_of(' ') + 1);
    text += "\n";
  }
  return hidden > 0 ? text + "  and " + std::to_string(hidden) + " more kinds\n" : text;
}

bool differ(std::span<const Side> sides, const Describe& describe) {
  const std::string first = describe(*sides.front().call);
  return std::ranges::any_of(sides,
                             [&](const Side& side) { return describe(*side.call) != first; });
}

// The first tensor of a manifest that is not the same on all sides.
Describe first_difference(std::span<const Side> sides) {
  std::size_t longest = 0;
  for (const Side& side : sides) {
    if (side.call->manifest) longest = std::max(longest, side.call->manifest->entries.size());
  }
  for (std::size_t index = 0; index < longest; ++index) {
    const Describe entry = [index](const Call& call) -> std::string {
      if (!call.manifest) return "a single tensor";
      if (index < call.manifest->entries.size()) return call.manifest->entries[index];
      return "no more than " + std::to_string(call.manifest->entries.size()) + " tensors";
    };
    if (differ(sides, entry)) return entry;
  }
  return [](const Call&) { return ""; };
}

// Chooses the remedy for ranks that wait in different calls. A label's remedy comes first, since a
// rank that waits for gradients is usually held up by another rank's call.
std::string deadlock_remedy(std::span<const Side> sides) {
  for (const Side& side : sides) {
    const auto& label = side.call->label;
    if (label && !label->remedy.empty()) return label->remedy;
  }
  if (std::ranges::any_of(sides, [](const Side& side) { return side.call->step >= 0; })) {
    return "Every rank must make the same calls: look for one that only some make. Gradients wait "
           "until every rank has run backward() too, or has called step(). Wrap a pass that only "
           "some ranks run in optimizer.no_sync(), or set RONDEL_WAIT=step. If a rank has run out "
           "of data, let every rank call join() after its loop.";
  }
  return "Every rank must make the same calls, with the same names. To make them in different "
         "orders, use the _async forms.";
}

// One respect in which calls may differ.
struct Facet {
  Describe describe;
  const char* remedy;
  bool part_of_tensor = false;  // shown whether it differs or not
};

std::vector<Facet> facets(std::span<const Side> sides) {
  using Text = std::string;
  const bool gathers = sides.front().call->rows_may_differ();
  return {
      {[](const Call& call) { return "step " + std::to_string(call.step + 1); },
       "Every rank must run the same number of backward passes and steps. Wrap a pass that only "
       "some ranks run in optimizer.no_sync()."},
      {first_difference(sides),
       "Every rank must pass the same tensors in the same order. Build the same model on every "
       "rank, and freeze the same parameters."},
      {[](const Call& call) { return Text(call.spec.dtype); },
       "Every rank must pass the same dtype.", true},
      {shape,
       gathers ? "Only the first dimension may differ between ranks."
               : "Every rank must pass the same shape. To join tensors of different lengths, use "
                 "allgather.",
       true},
      {[](const Call& call) { return call.on_gpu ? "on a GPU" : "on the CPU"; },
       "Every rank must pass a tensor on its GPU, or every rank one on the CPU."},
      {[](const Call& call) { return call.is_captured ? "captured" : "not captured"; },
       "Every rank must capture its CUDA graph at the same step, and replay it at the same steps."},
      {[](const Call& call) { return "op=" + Text(name_of(call.spec.reduction)); },
       "Every rank must pass the same op."},
      {[sides](const Call& call) {
         const std::size_t root = call.spec.root;  // a group rank
         return "root_rank=" + std::to_string(root < sides.size() ? sides[root].rank : root);
       },
       "Every rank must pass the same root_rank."},
      {[](const Call& call) { return "prescale_factor=" + number(call.spec.prescale); },
       "Every rank must pass the same factors. To weigh ranks differently, multiply first."},
      {[](const Call& call) { return "postscale_factor=" + number(call.spec.postscale); },
       "Every rank must pass the same factors. To weigh ranks differently, multiply afterwards."},
      {[](const Call& call) { return "algorithm=" + Text(algorithm_name(call.spec.algorithm)); },
       "Every rank must pass the same algorithm."},
      {[](const Call& call) {
         const bool compressed = call.spec.wire != call.spec.scalar && !call.spec.divides;
         return compressed ? "compressed" : "not compressed";
       },
       "Every rank must pass the same compression."},
  };
}

std::string title_and_tensor(const Call& call) {
  return tensor(call).empty() ? title(call) : title(call) + "  " + tensor(call);
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, runs = 0; first < ranks.size(); ++runs) {
    if (runs == kMostRuns) return text + " and " + std::to_string(ranks.size() - first) + " more";
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += (first > 0 ? ", " : "") + std::to_string(ranks[first]);
    if (last > first) text += "-" + std::to_string(ranks[last]);
    first = last + 1;
  }
  return text;
}

std::string describe_call(const Call& call) {
  return call.spec.kind == Kind::Leave ? title(call) : title(call) + where(call);
}

std::string describe_mismatch(std::span<const Side> sides) {
  if (differ(sides, kind)) {
    return "ranks make different calls at the same point\n" + table(sides, title_and_tensor) +
           "Every rank must make the same unnamed calls in the same order. Look for a call that "
           "only some ranks make.";
  }
  std::vector<Facet> differing = facets(sides);
  std::erase_if(differing, [&](const Facet& facet) { return !differ(sides, facet.describe); });
  const auto describe = [&](const Call& call) {
    std::string text = tensor(call);
    for (const Facet& facet : differing) {
      if (!facet.part_of_tensor) text += (text.empty() ? "" : "  ") + facet.describe(call);
    }
    return text;
  };
  return "ranks disagree on " + title(*sides.front().call) + "\n" + table(sides, describe) +
         (differing.empty() ? "Every rank must pass the same arguments." : differing[0].remedy);
}

std::string describe_deadlock(std::span<const Side> sides) {
  return "ranks wait for each other in different calls\n" + table(sides, title_and_tensor) +
         deadlock_remedy(sides);
}

std::string describe_join_refusal(const Call& call, std::span<const Side> joined) {
  return ranks_of(joined) + " called join()" + where(*joined[0].call) + " without making " +
         title(call) + where(call) +
         (call.is_captured ? "\nThat call is being captured in a CUDA graph, which a rank that has "
                             "joined would not replay. Give every rank the same number of steps."
          : call.spec.despite_join ? "\nThat call is on a GPU, which a rank that has joined has "
                                     "not used. Pass its number to join(device)."
                                   : "\nA rank that has joined takes part only in allreduce and "
                                     "barrier. Make other calls after join() has returned.");
}

std::string describe_departure(const Call& call, std::span<const Side> gone) {
  // A shutdown's site says how it came about.
  const std::string text =
      ranks_of(gone) + " " + site(*gone[0].call) + " without making " + describe_call(call);
  if (call.label && !call.label->remedy.empty()) return text + "\n" + call.label->remedy;
  return text +
         "\nEvery rank must make the same calls. Check that none leaves its loop early. If ranks "
         "get different numbers of batches, let each call join() after its loop.";
}

}  // namespace rondel
