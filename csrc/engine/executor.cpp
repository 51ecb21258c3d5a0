#include "engine/executor.hpp"

#include <bit>

#include "device/dispatch.hpp"

namespace rondel {

// A partial average is its sum over some divisor, so that it cannot overflow. For 16-bit floats
// that is the true count, which keeps the smallest values. Wider floats take the next power of two,
// which loses nothing: their average has the bits of the plain sum, divided once.
Kernel Combination::kernel(const Step& reduce) const {
  Kernel kernel{kernel_op, dtype, dtype};
  if (kernel_op != KernelOp::Mean) return kernel;
  const auto divisor = [&](int count) {
    return count == ranks || size_of(dtype) == 2 ? count : int(std::bit_ceil(unsigned(count)));
  };
  kernel.first_weight = divisor(reduce.own);
  kernel.second_weight = divisor(reduce.incoming);
  kernel.divisor = divisor(reduce.own + reduce.incoming);
  return kernel;
}

void Executor::start(Schedule schedule, const Buffer& input, const Buffer& output,
                     Combination combination) {
  input_ = &input;
  output_ = &output;
  // Only two single pieces of memory are known to be apart.
  const Range in = input.all(), out = output.all();
  const std::byte *const from = in.head().data(), *const to = out.head().data();
  is_in_place_ =
      !in.contiguous() || !out.contiguous() || (from < to + out.bytes() && to < from + in.bytes());
  combination_ = combination;
  item_bytes_ = size_of(combination.dtype);
  blocks_ = std::move(schedule.blocks);
  stages_.clear();
  tick_ = ticks_ = first_live_stage_ = 0;

  const std::size_t chunk = transport_.pace().chunk_bytes;
  const auto add = [&](const Step& step, int previous, bool reads_input) {
    const std::uint64_t slices = (blocks_[step.block].count * item_bytes_ + chunk - 1) / chunk;
    const bool follows_send = previous != kNone && stages_[previous].step.action == Action::Send;
    const int last_write = follows_send ? stages_[previous].last_write : previous;
    for (int send = previous; step.action != Action::Send && send != last_write;
         send = stages_[send].previous) {
      Stage& earlier = stages_[send];
      earlier.may_lend &= earlier.step.round < step.round || !holds_up_writes(earlier);
    }
    stages_.push_back({step, previous, last_write, reads_input, slices});
    ticks_ = std::max(ticks_, step.round + slices);
  };

  latest_.assign(blocks_.size(), kNone);
  for (const Step& step : schedule.steps) {
    if (step.action != Action::Send) latest_[step.block] = 0;
  }
  for (int block = 0; block < int(blocks_.size()); ++block) {
    const bool received = std::exchange(latest_[block], kNone) != kNone;
    if (!received && blocks_[block].input != kNowhere && blocks_[block].output != kNowhere) {
      add({0, Action::Receive, kNone, block}, kNone, true);
    }
  }
  for (const Step& step : schedule.steps) {
    const int previous = std::exchange(latest_[step.block], int(stages_.size()));
    add(step, previous,
        previous == kNone ||
            (stages_[previous].reads_input && stages_[previous].step.action == Action::Send));
  }
}

Progress Executor::advance() {
  open_ticks();
  bool moved = false;
  for (Task& task : tasks_) moved |= task.state == Task::Open && try_start(task);
  moved |= transport_.flush();
  for (Task& task : tasks_) moved |= task.state == Task::Started && try_finish(task);
  std::erase_if(tasks_, [](const Task& task) { return task.state == Task::Finished; });
  if (tasks_.empty() && tick_ == ticks_) return Progress::Done;
  return moved ? Progress::Some : Progress::None;
}

void Executor::open_ticks() {
  const std::uint64_t window = transport_.pace().window;
  const auto tick_of = [&](const Task& task) {
    return task.slice + stages_[task.stage].step.round;
  };
  for (; tick_ < ticks_ && (tasks_.empty() || tick_ < tick_of(tasks_.front()) + window); ++tick_) {
    for (std::size_t index = first_live_stage_; index < stages_.size(); ++index) {
      const Stage& stage = stages_[index];
      if (std::uint64_t(stage.step.round) > tick_) break;
      const std::uint64_t slice = tick_ - stage.step.round;
      if (slice >= stage.slices) {
        first_live_stage_ += index == first_live_stage_;
      } else if (stage.step.peer == kNone) {
        tasks_.push_back({int(index), slice, 0, Task::Started});
      } else {
        tasks_.push_back({int(index), slice, lane(stage.step).opened++});
      }
    }
  }
}

// A send needs the slice's last write. A write also needs every send since then to have let go.
bool Executor::is_ready(const Task& task) const {
  const Stage& stage = stages_[task.stage];
  if (stage.step.action != Action::Send) {
    for (int send = stage.previous; send != stage.last_write; send = stages_[send].previous) {
      if (stages_[send].finished <= task.slice && holds_up_writes(stages_[send])) return false;
    }
  }
  return stage.last_write == kNone || stages_[stage.last_write].finished > task.slice;
}

Range Executor::range(const Task& task, bool input) const {
  const Block& block = blocks_[stages_[task.stage].step.block];
  const std::size_t chunk = transport_.pace().chunk_bytes, within = task.slice * chunk;
  return (input ? input_ : output_)
      ->range((input ? block.input : block.output) * item_bytes_ + within,
              std::min(chunk, block.count * item_bytes_ - within));
}

bool Executor::try_start(Task& task) {
  const Stage& stage = stages_[task.stage];
  Lane& own = lane(stage.step);
  if (own.started != task.turn) return false;
  Link& link = transport_.link(stage.step.peer);
  if (stage.step.action == Action::Send) {
    if (!is_ready(task)) return false;
    const Range data = range(task, stage.reads_input);
    const bool lends = stage.may_lend && link.can_lend(data);
    if (lends ? !(task.loan = link.lend(data)) : !link.start_send(data)) return false;
  } else {
    const Range out = range(task, false);
    const bool direct = stage.step.action == Action::Receive && out.contiguous() && is_ready(task);
    if (!link.start_receive(out.bytes(), direct ? out.head().data() : nullptr)) return false;
  }
  ++own.started;
  task.state = Task::Started;
  return true;
}

bool Executor::try_finish(Task& task) {
  Stage& stage = stages_[task.stage];
  if (stage.step.peer == kNone) {
    device_.copy(range(task, false), range(task, true));
  } else {
    Lane& own = lane(stage.step);
    if (own.finished != task.turn) return false;
    Link& link = transport_.link(stage.step.peer);
    if (stage.step.action == Action::Send) {
      if (task.loan ? !link.is_returned(task.loan) : !link.finish_send()) return false;
    } else {
      std::byte* message = link.arrived();
      if (!message || !is_ready(task)) return false;
      const Range out = range(task, false), in(message, out.bytes());
      if (stage.step.action == Action::Reduce) {
        device_.run(combination_.kernel(stage.step), out, range(task, stage.reads_input), in);
      } else {
        device_.copy(out, in);  // nothing to do if it landed there
      }
      link.finish_receive();
    }
    ++own.finished;
  }
  ++stage.finished;
  task.state = Task::Finished;
  return true;
}

}  // namespace rondel
