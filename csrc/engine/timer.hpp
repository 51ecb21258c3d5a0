// For the waits that no watchdog covers: that of `init()` for the other ranks to start, and those
// of a rank that has failed and must end.
#pragma once

#include <condition_variable>
#include <cstdio>
#include <mutex>
#include <string>
#include <utility>

#include "device/thread.hpp"
#include "engine/exit.hpp"

namespace rondel {

// Prints its text after a time, unless it is cancelled first. It may then end the process.
class Timer {
 public:
  Timer(double seconds, std::string text, int exit_status, Cause cause = Cause::Failure)
      : thread_(start_thread("rondel-timer", [=, this] {
          std::unique_lock lock(mutex_);
          if (changed_.wait_for(lock, std::chrono::duration<double>(seconds),
                                [&] { return cancelled_; }))
            return;
          std::fputs(text.c_str(), stderr);
          if (exit_status != 0) SuddenExit::now(exit_status, cause);
        })) {}
  ~Timer() { cancel(); }

  void cancel() {
    if (const std::lock_guard lock(mutex_); std::exchange(cancelled_, true)) return;
    changed_.notify_one();
    thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool cancelled_ = false;
  std::thread thread_;
};

}  // namespace rondel
