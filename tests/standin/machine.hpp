// A GPU that is as lazy as CUDA allows. Queued work runs only once something that must follow it is
// awaited, so work that nobody was made to wait for has not happened: a missing wait gives a wrong
// result every time. Misuse that a real GPU might let pass ends the process.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace standin {

// Returns whether it has finished. If not, it is tried again when something has changed.
using Work = std::function<bool()>;

struct Point {  // in a stream: after this many pieces of work
  CUstream stream = nullptr;
  std::size_t position = 0;
};

}  // namespace standin

struct CUstream_st {
  std::deque<standin::Work> queue;
  std::size_t done = 0, wanted = 0;
  std::set<std::size_t> goals;                               // wanted, but held back by `waits`
  std::deque<std::pair<std::size_t, standin::Point>> waits;  // where each is, and for what
  bool is_host = false;     // its work is the host's own, so a wait on it blocks
  CUgraph graph = nullptr;  // into which it is being captured
};

namespace standin {

// One lock guards everything. The functions below it need it held.
using Lock = std::unique_lock<std::mutex>;
Lock enter();

CUstream new_stream();
CUstream resolve(CUstream stream);  // null is the default stream
Point end_of(CUstream stream);
Point enqueue(CUstream stream, Work work);
// The stream's earlier work is held back until the other point is reached, unless that needs it.
void enqueue_wait(CUstream stream, Point other);
// Lets every stream run to its end, as a real GPU would by itself.
void want_all();
bool all_are_done();
// Lets the GPU run up to the point. Returns whether it has got there.
bool want(Point point);
void await(Lock& lock, const std::function<bool()>& condition);
// Gives up after that long. Returns whether the condition holds.
bool await(Lock& lock, const std::function<bool()>& condition, int seconds);
void announce();

// Device addresses are not host addresses: a host that touches one crashes. Memory exists from its
// allocation to its release, both in stream order, and is never reused.
CUdeviceptr allocate(std::size_t bytes, CUstream stream);
void release(CUdeviceptr address, CUstream stream);
void* allocate_pinned(std::size_t bytes);
// Where the bytes really are, for work that is running.
std::byte* reach(const void* address, std::size_t bytes);
std::size_t allocated_bytes();
// Lets work reach any host memory, so that CPU tensors can pose as a GPU's.
void admit_host_memory();

// Adds to one of the counts that tests read.
void count(const std::string& what, std::size_t amount = 1);
std::size_t count_of(const std::string& what);

int bus_of(int device);
int current_device();  // of this thread's context, which must be there
int setting(const char* variable, int otherwise);
[[noreturn]] void fail(const std::string& reason);

}  // namespace standin
