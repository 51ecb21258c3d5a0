// Decides, from every rank's report, what runs and what fails. All ranks decide alike.
#pragma once

#include <variant>

#include "device/error.hpp"
#include "engine/report.hpp"

namespace rondel {

struct Verdict {  // for one rank; the numbers are indices of its report's entries
  struct Ready {
    // A rank that has joined lacks some calls: those are the calls of other ranks, in the reports.
    std::variant<std::size_t, const Call*> call;
    int absent = 0;  // see `Operation`
  };
  std::vector<Ready> ready;        // in the order in which all ranks run them
  std::uint64_t calls_missed = 0;  // since it has joined
  std::vector<std::pair<std::size_t, Error>> failed;
  // After a deadlock, ranks have made different numbers of unnamed calls. All go on from these.
  std::optional<Counts> counts;
};

Verdict resolve(std::span<const Report> reports, int own);

}  // namespace rondel
