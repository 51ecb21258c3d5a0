// Ends a rank from native code, where Python's exit handlers cannot tell a supervisor why.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>

#include "device/error.hpp"

namespace rondel {

class SuddenExit {
 public:
  // An elastic job's supervisor reads this line from `path`, and then starts the ranks again.
  static void report_to(std::string path, std::string line) {
    const std::lock_guard lock(report().mutex);
    report().path = std::move(path);
    report().line = std::move(line);
  }

  // Without MPI there may be no launcher to end the other ranks.
  static void end_job_with(std::function<void(int status)> end_job) {
    const std::lock_guard lock(report().mutex);
    report().end_job = std::move(end_job);
  }

  // A mismatch is not reported, since it would only come again.
  [[noreturn]] static void now(int status, Cause cause) {
    const std::lock_guard lock(report().mutex);
    if (cause != Cause::Mismatch && !report().path.empty()) {
      const int file = open(report().path.c_str(), O_WRONLY | O_NOCTTY | O_NONBLOCK);
      if (file >= 0) std::ignore = write(file, report().line.data(), report().line.size());
    }
    if (report().end_job) report().end_job(status);
    std::_Exit(status);
  }

 private:
  struct Report {
    std::mutex mutex;
    std::string path, line;
    std::function<void(int)> end_job;
  };
  // It is never destroyed, because a thread may end the process during the exit handlers.
  static Report& report() {
    static Report* const only = new Report;
    return *only;
  }
};

}  // namespace rondel
