// Events, and the capture of a stream's work in a graph. All of it needs the machine's lock.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "machine.hpp"

namespace standin {

using Node = std::function<void(Lock&)>;
using Clock = std::map<CUstream, std::size_t>;  // how many captured calls of each stream come first

// Makes the call now, or at each replay if the stream is being captured.
void submit(Lock& lock, CUstream stream, Node node);
void record(CUevent event, CUstream stream);
void wait(Lock& lock, CUstream stream, CUevent event);
// For the calls that CUDA forbids during any thread's capture.
void require_safe(const char* call);

}  // namespace standin

struct CUevent_st {
  // One that was never recorded counts as reached.
  std::shared_ptr<standin::Point> point = std::make_shared<standin::Point>();
  int queries = 0, glances = 0;
  CUgraph graph = nullptr;  // if it was recorded in a capture
  standin::Clock clock;
};

struct CUgraph_st {
  std::size_t id;
  bool is_open = true;
  std::vector<standin::Node> nodes;
  std::map<CUstream, standin::Clock> clocks;
  std::vector<std::function<void()>> destructors;
};
