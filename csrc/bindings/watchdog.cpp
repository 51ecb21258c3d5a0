#include "watchdog/watchdog.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <future>

#include "bindings/bindings.hpp"
#include "engine/diagnostics.hpp"
#include "engine/negotiation.hpp"
#include "engine/timer.hpp"

namespace rondel {
namespace {

using namespace std::chrono_literals;

// Reading a running thread's frames without the GIL could crash it. So a thread first asks for the
// GIL. If that does not come, its holder is in a native call, the frames stand still, and a signal
// lets faulthandler write them to a file.
class StackTaker {
 public:
  StackTaker(int signal, int file) : signal_(signal), file_(file) {}

  std::string operator()() {
    const bool is_ready = taking_.valid() && taking_.wait_for(0s) == std::future_status::ready;
    if (!taking_.valid() || (is_ready && Clock::now() - asked_at_ > 10s)) {
      taking_ = std::async(std::launch::async, with_the_gil);
      asked_at_ = Clock::now();
    }
    if (taking_.wait_for(20ms) == std::future_status::ready)
      return std::exchange(taking_, {}).get();
    return Clock::now() - asked_at_ > 700ms ? without_the_gil() : "";
  }

 private:
  static std::string with_the_gil() {
    const nb::gil_scoped_acquire gil;
    try {
      return nb::cast<std::string>(
          nb::module_::import_("rondel._runtime.stacks").attr("describe")());
    } catch (const std::exception& error) {
      return std::string("  it cannot be taken: ") + error.what() + "\n";
    }
  }

  std::string without_the_gil() const {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal_);
    lseek(file_, 0, SEEK_SET);
    pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    raise(signal_);
    pthread_sigmask(SIG_BLOCK, &only, nullptr);
    std::string text(std::clamp<off_t>(lseek(file_, 0, SEEK_CUR), 0, 8 << 10), ' ');
    text.resize(std::max<ssize_t>(pread(file_, text.data(), text.size(), 0), 0));
    return "  (a native call holds the GIL)\n" + text;
  }

  int signal_, file_;
  std::shared_future<std::string> taking_;
  Clock::time_point asked_at_;
};

// Reads a control message as a rank would, and returns what an error would say of its calls.
std::string read_control_message(bool is_report, nb::bytes message, int ranks) {
  const std::span bytes(reinterpret_cast<const std::byte*>(message.c_str()), message.size());
  if (is_report) {
    const Report report = Report::decode(bytes);
    std::vector<Side> sides;
    for (const Report::Entry& entry : report.entries)
      sides.push_back({int(sides.size()), &entry.call});
    return sides.empty() ? "" : describe_mismatch(sides);
  }
  const std::vector<Status> statuses(ranks, ControlMessage::decode(bytes, ranks).status);
  const std::vector<Edge> edges = edges_of(statuses);
  std::string text;
  for (const Edge& edge : edges)
    text += describe_call(edge.wait->call) + rank_list(culprits(edge, edges, ranks));
  return text;
}

nb::bytes sample_control_message(bool is_report) {
  Call call{CollectiveSpec::make(Kind::Allgather, {"float32", 4}),
            "loss",
            7,
            {3, 5},
            {},
            2,
            1,
            false,
            {}};
  Call bucket = call;
  bucket.manifest = std::make_shared<Manifest>(std::vector<std::string>{"a", "b"},
                                               std::vector<std::uint64_t>{4, 8});
  bucket.label = std::make_shared<Label>(Label{"gradients", 1, 2, 0, "Call it on every rank."});
  const Status status{
      true, true, {{1, 5, {0, 1}, {11, 12}, false, false, {{call, 3, true, false}}}}};
  const std::vector<std::byte> bytes =
      is_report
          ? Report{1, true, {}, {{call, true}, {bucket, false}}}.encode()
          : ControlMessage{ControlMessage::Topic::Answer, 1, false, Cause::Peer, "stack", status}
                .encode();
  return nb::bytes(bytes.data(), bytes.size());
}

// What one rank works out when the ranks of a job wait in different calls, or else all for the
// last.
std::string rehearse_a_wait(int ranks, bool calls_differ) {
  std::vector<Report> reports;
  const std::vector<std::string> hostnames(ranks, "host");
  DeadlockProbe probe(0, hostnames, {1, INFINITY, INFINITY});
  for (int rank = 0; rank < ranks; ++rank) {
    Call call{};
    call.spec = CollectiveSpec::make(Kind::Allreduce, {"float32", 4});
    call.name = calls_differ ? "loss " + std::to_string(rank) : "loss";
    Status::Queue queue{0, 0, {}, {call.key()}, false, false, {{call, 60, true, false}}};
    const bool waits = calls_differ || rank + 1 < ranks;
    reports.push_back({rank, true, {}, {{call, true}}});
    probe.take({ControlMessage::Topic::Answer,
                rank,
                false,
                Cause::Failure,
                "",
                {true, waits, {waits ? queue : Status::Queue{}}}});
  }
  const Verdict verdict = resolve(reports, 0);
  const std::string warning = probe.conclude(0).warning;
  return verdict.failed.empty() ? warning : verdict.failed[0].second.what();
}

}  // namespace

void bind_watchdog(nb::module_& module) {
  using namespace nb::literals;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  using Ref = Shared<Watchdog>;

  nb::class_<Ref>(module, "Watchdog")
      .def("__init__",
           [](Ref* self, const Shared<Engine>& engine, const Shared<Network>& network, int rank,
              std::vector<std::string> hostnames, double warning, double timeout, double silence,
              int signal, int file) {
             auto channel =
                 std::make_unique<ControlChannel>(network.pointer, rank, int(hostnames.size()));
             new (self) Ref{owned_by_this_process(
                 new Watchdog(engine.pointer, std::move(channel), rank, hostnames,
                              {warning, timeout, silence}, StackTaker(signal, file)))};
           })
      .def(
          "is_first_to_fail", [](const Ref& self) { return self.pointer->is_first_to_fail(); },
          WithoutGil())
      .def("summon", [](const Ref& self, int rank,
                        std::string text) { self.pointer->summon(rank, std::move(text)); })
      .def("take_summons", [](const Ref& self, int file) { self.pointer->take_summons(file); })
      .def(
          "stop",
          [](const Ref& self) {
            self.pointer->stop();
            return self.pointer->channel().sent();
          },
          WithoutGil())
      .def(
          "drain",
          [](const Ref& self, std::uint64_t messages) { self.pointer->channel().drain(messages); },
          WithoutGil());

  nb::class_<Timer>(module, "Timer")
      .def(nb::init<double, std::string, int>())
      .def("cancel", &Timer::cancel);

  module.def("report_sudden_exits", &SuddenExit::report_to);
  module.def("rehearse_a_wait", &rehearse_a_wait);
  module.def("sample_control_message", &sample_control_message);
  module.def("read_control_message", [](bool is_report, nb::bytes message, int ranks) {
    const std::string text = read_control_message(is_report, message, ranks);
    return nb::bytes(text.data(), text.size());
  });
}

}  // namespace rondel
