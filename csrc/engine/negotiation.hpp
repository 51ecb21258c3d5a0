// Decides, from every rank's report, what runs and what fails. All ranks decide alike.
#pragma once

#include "device/error.hpp"
#include "engine/report.hpp"

namespace rondel {

struct Verdict {  // for one rank; the numbers are places among its report's entries
  std::vector<std::size_t> ready;  // in the order in which all ranks run them
  std::vector<std::pair<std::size_t, Error>> failed;
  // After a deadlock, ranks have made different numbers of unnamed calls. All go on from these.
  std::optional<Counts> counts;
};

Verdict resolve(std::span<const Report> reports, int own);

}  // namespace rondel
