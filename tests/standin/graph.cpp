// Stream capture. A graph is the list of the calls that were captured, and a replay makes them
// again. So a wait that is missing in a graph gives a wrong result too.
#include "graph.hpp"

#include <cudaTypedefs.h>

#include <list>

using namespace standin;

struct CUuserObject_st {
  CUhostFn destroy;
  void* held;
};

namespace {

thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
std::list<CUgraph_st> graphs;
int captures = 0;

void join(CUstream stream, CUgraph graph) {
  stream->graph = graph;
  graph->clocks[stream];
}

}  // namespace

void standin::submit(Lock& lock, CUstream stream, Node node) {
  stream = resolve(stream);
  if (!stream->graph) return node(lock);
  stream->graph->nodes.push_back(std::move(node));
  ++stream->graph->clocks[stream][stream];
}

void standin::require_safe(const char* call) {
  if (captures > 0 && mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    fail(std::string(call) + " spoils a capture, unless its thread's capture mode is relaxed");
}

void standin::record(CUevent event, CUstream stream) {
  stream = resolve(stream);
  *event = {};
  event->graph = stream->graph;
  if (!stream->graph) return void(*event->point = end_of(stream));
  event->clock = stream->graph->clocks[stream];
  stream->graph->nodes.push_back([=, point = event->point](Lock&) { *point = end_of(stream); });
}

void standin::wait(Lock& lock, CUstream stream, CUevent event) {
  stream = resolve(stream);
  const Node node = [stream, point = event->point](Lock& held) {
    if (stream->is_host) return await(held, [&] { return want(*point); });
    enqueue_wait(stream, *point);
  };
  if (!event->graph && !stream->graph) return node(lock);
  if (!event->graph) fail("a stream that is being captured waits for work outside the capture");
  if (!event->graph->is_open) fail("a stream waits for an event of a capture that has ended");
  if (stream->graph && stream->graph != event->graph) fail("two captures would merge");
  join(stream, event->graph);
  Clock& clock = stream->graph->clocks[stream];
  for (const auto& [other, count] : event->clock) clock[other] = std::max(clock[other], count);
  stream->graph->nodes.push_back(node);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* other) {
  std::swap(mode, *other);
  return CUDA_SUCCESS;
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t* id, CUgraph* graph, const CUgraphNode**,
                                              size_t*) {
  current_device();
  const Lock lock = enter();
  const CUgraph found = resolve(stream)->graph;
  *status = found ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (found) *id = found->id, *graph = found;
  return CUDA_SUCCESS;
}
static_assert(
    std::is_same_v<decltype(&cuStreamGetCaptureInfo_v2), PFN_cuStreamGetCaptureInfo_v11030>);

CUresult cuUserObjectCreate(CUuserObject* object, void* held, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  if (references != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    return CUDA_ERROR_INVALID_VALUE;
  *object = new CUuserObject_st{destroy, held};
  return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned flags) {
  const Lock lock = enter();
  if (flags != CU_GRAPH_USER_OBJECT_MOVE) fail("nobody would release this object");
  graph->destructors.push_back([object] {
    object->destroy(object->held);
    delete object;
  });
  return CUDA_SUCCESS;
}

extern "C" {

CUgraph standin_begin_capture(CUstream stream) {
  const Lock lock = enter();
  CUgraph_st& graph = graphs.emplace_back();
  graph.id = graphs.size();
  join(resolve(stream), &graph);
  ++captures;
  return &graph;
}

// Returns whether the stream has waited for all that the other streams of the capture have done.
bool standin_end_capture(CUstream stream) {
  const Lock lock = enter();
  CUgraph_st& graph = *resolve(stream)->graph;
  bool is_joined = true;
  for (auto& [member, clock] : graph.clocks) {
    is_joined &= graph.clocks.at(resolve(stream))[member] == clock[member];
    member->graph = nullptr;
  }
  graph.is_open = false;
  --captures;
  return is_joined;
}

std::size_t standin_graph_size(CUgraph graph) {
  const Lock lock = enter();
  return graph->nodes.size();
}

// The caller may do work of its own between two parts of a replay.
void standin_replay(CUgraph graph, std::size_t first, std::size_t end) {
  Lock lock = enter();
  for (std::size_t index = first; index < end; ++index) graph->nodes.at(index)(lock);
}

// Its replays must have finished.
void standin_destroy_graph(CUgraph graph) {
  const Lock lock = enter();
  graph->nodes.clear();
  for (const auto& destructor : std::exchange(graph->destructors, {})) destructor();
}
}
