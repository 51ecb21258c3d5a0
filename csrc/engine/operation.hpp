// A call in flight. Between `Engine::submit` and `done`, only the engine touches it and its memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>

#include "device/device.hpp"
#include "device/error.hpp"
#include "engine/call.hpp"
#include "engine/gpu_access.hpp"

namespace rondel {

using Clock = std::chrono::steady_clock;

struct Operation;

// A receive from any rank waits here, until one of its probes finds a send or all have failed.
struct Choice {
  std::shared_ptr<Operation> receive;
  std::size_t probes_left;
  bool is_made = false;
};

struct Operation {
  Call call;
  Buffer input, output;
  std::vector<std::uint64_t> flags;  // a reduction combines these by OR

  // The size of an allgather's or an alltoall's result is known only once ranks agree. The caller's
  // output is a guess: if it is wrong, the result is left in `spill`.
  std::vector<std::uint64_t> splits;  // by rank: an alltoall's rows, or the bytes of shares
  std::vector<std::uint64_t> rows;    // that came, by rank
  Memory spill;
  // What the exchange has shown: an allreduce can run in windows, or an alltoall has even splits.
  bool is_alike = false;

  // A rank that has joined makes a proxy for each call of the others, whose data changes no result.
  bool is_proxy = false;
  Memory filler;
  int absent = 0;  // the ranks that have joined, and that an average therefore leaves out
  std::uint64_t calls_missed = 0;  // by a join, while it waited
  int last_to_join = 0;

  std::shared_ptr<Choice> choice;  // of a probe
  int source = -1;                 // the rank that a receive from any rank has chosen

  Clock::time_point accepted, offered, agreed;  // only for a join, or while a trace is taken

  // For memory on a GPU.
  std::shared_ptr<GpuAccess> access;
  std::shared_ptr<Graph> graph;  // into which the caller's stream is being captured
  Event input_ready;             // on the caller's stream
  bool reached_gpu = false;      // work has been queued, which a capture does not do
  GpuWatch::Result result;

  std::optional<Error> error;
  std::atomic<bool> done = false;        // its release publishes all of the above
  std::atomic<bool> awaited = false;     // a thread is blocked on it; only a hint, so relaxed
  std::atomic<bool> polled = false;      // likewise, a thread has asked whether it is over
  std::atomic<double> limit = INFINITY;  // likewise, the seconds after which that thread gives up
  std::optional<double> wanted_since;    // when the watchdog first saw either, by its clock
  double wanted_until = 0;               // and when it last did
  std::atomic<Clock::time_point> awaited_since{};  // only while a trace is taken
  bool is_offered = false;    // its exchange was opened before it was submitted
  bool is_running = false;    // the ranks have agreed on it
  bool is_cut_short = false;  // it failed while running, so MPI may still use its memory
  bool deferred = false;      // some rank did not have it when ranks last compared

  bool is_done() const { return done.load(std::memory_order_acquire); }
  // Whether it is done, and no work that is queued on a GPU can still use its memory.
  bool is_over() const {
    return is_done() && !is_cut_short &&
           (!reached_gpu || (result.ready && !access->gpu.is_pending(result.ready)));
  }
};

}  // namespace rondel
