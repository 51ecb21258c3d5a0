// Runs any schedule on any transport, in a pipeline.
//
//   slice   a part of a block that fits one message
//   task    one step of the schedule, for one slice
//   tick    slice + round: slice 1 takes its first round while slice 0 takes its second
//
// Tasks open tick by tick, a window of ticks at a time, and then go as soon as their data allow.
// Both ends of a link list its messages in the same order, so messages need no tags. A task waits
// only for tasks of earlier ticks, or for a send or an earlier reduction of its own tick, so the
// oldest tick can always finish. A loan lasts until the peer has taken the data, so a block is not
// lent in a round that also overwrites it.
#pragma once

#include "algorithms/schedule.hpp"
#include "device/device.hpp"
#include "engine/activity.hpp"
#include "transport/transport.hpp"

namespace rondel {

// How values are combined, among how many ranks. Data that only moves is bytes with no kernel_op.
struct Combination {
  DType dtype = DType::UInt8;
  KernelOp kernel_op = KernelOp::Convert;
  int ranks = 1;

  Kernel kernel(const Step& reduce) const;
};

class Executor final : public Activity {
 public:
  Executor(Transport& transport, Device& device, int ranks)
      : transport_(transport), device_(device), lanes_(2 * std::size_t(ranks)) {}

  // The buffers must outlive the run. They are either the same memory, or do not overlap.
  void start(Schedule schedule, const Buffer& input, const Buffer& output,
             Combination combination = {});
  Progress advance() override;

 private:
  static constexpr int kNone = -1;

  struct Stage {     // a step, and how far it has got
    Step step;       // with no peer, a copy from the input to the output
    int previous;    // the last stage before it on the same block
    int last_write;  // and the last of those that is no send
    bool reads_input;
    std::uint64_t slices;
    std::uint64_t finished = 0;
    bool may_lend = true;
  };

  struct Lane {  // one direction of a link
    std::uint64_t opened = 0, started = 0, finished = 0;
  };

  struct Task {
    int stage;
    std::uint64_t slice;
    std::uint64_t turn;  // its place in its lane
    enum { Open, Started, Finished } state = Open;
    std::uint64_t loan = 0;  // the ticket, if a send has lent its data
  };

  void open_ticks();
  bool try_start(Task& task);
  bool try_finish(Task& task);
  bool is_ready(const Task& task) const;
  bool holds_up_writes(const Stage& send) const { return is_in_place_ || !send.reads_input; }

  Lane& lane(const Step& step) { return lanes_[2 * step.peer + (step.action == Action::Send)]; }
  Range range(const Task& task, bool input) const;

  Transport& transport_;
  Device& device_;
  std::vector<Lane> lanes_;

  const Buffer* input_ = nullptr;
  const Buffer* output_ = nullptr;
  bool is_in_place_ = false;
  Combination combination_;
  std::size_t item_bytes_ = 1;
  std::vector<Block> blocks_;
  std::vector<Stage> stages_;
  std::vector<int> latest_;  // by block, while the stages are made
  std::vector<Task> tasks_;
  std::uint64_t tick_ = 0, ticks_ = 0;
  std::size_t first_live_stage_ = 0;
};

}  // namespace rondel
