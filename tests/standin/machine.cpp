#include "machine.hpp"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <thread>

namespace standin {
namespace {

constexpr std::size_t kAddressSpace = std::size_t(1) << 40, kAlignment = 256;
constexpr int kRubbish = 0xa5;

struct Allocation {
  std::size_t bytes;
  std::byte* data = nullptr;  // null until the stream gets there
};

void admit_goals(CUstream_st& stream) {
  for (; !stream.goals.empty(); stream.goals.erase(stream.goals.begin())) {
    const std::size_t goal = *stream.goals.begin();
    for (; !stream.waits.empty() && stream.waits.front().first <= goal; stream.waits.pop_front()) {
      if (!want(stream.waits.front().second)) return;
    }
    stream.wanted = goal;
  }
}

struct Machine {
  Machine() {
    std::thread([this] { run(); }).detach();
  }

  void run() {
    for (Lock lock(mutex);;) {
      const std::size_t before = changes;
      for (CUstream_st& stream : streams) {
        admit_goals(stream);
        while (stream.done < stream.wanted && stream.queue.front()()) {
          stream.queue.pop_front();
          ++stream.done;
          announce();
        }
      }
      if (changes == before) changed.wait_for(lock, std::chrono::milliseconds(200));
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::size_t changes = 0;
  std::list<CUstream_st> streams{1};
  const CUdeviceptr first = reinterpret_cast<CUdeviceptr>(
      mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  CUdeviceptr next = first;
  std::map<CUdeviceptr, Allocation, std::greater<>> memory;
  bool admits_host_memory = false;
  std::map<std::string, std::size_t> counts;
};

Machine& machine() {
  static Machine& instance = *new Machine;  // its thread outlives the statics
  return instance;
}

std::byte* rubbish(std::size_t bytes) {
  void* data = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
  return static_cast<std::byte*>(std::memset(data, kRubbish, bytes));
}

}  // namespace

Lock enter() { return Lock(machine().mutex); }

CUstream new_stream() { return &machine().streams.emplace_back(); }

CUstream resolve(CUstream stream) {
  if (!stream) return &machine().streams.front();
  for (CUstream_st& known : machine().streams) {
    if (&known == stream) return stream;
  }
  fail("an unknown stream");
}

Point end_of(CUstream stream) {
  stream = resolve(stream);
  return {stream, stream->done + stream->queue.size()};
}

Point enqueue(CUstream stream, Work work) {
  if (resolve(stream)->graph) fail("this work cannot be captured");
  resolve(stream)->queue.push_back(std::move(work));
  return end_of(stream);
}

bool want(Point point) {
  if (!point.stream || point.stream->done >= point.position) return true;
  if (point.stream->wanted < point.position && point.stream->goals.insert(point.position).second) {
    announce();
  }
  return false;
}

void enqueue_wait(CUstream stream, Point other) {
  const Point own = enqueue(stream, [other] { return want(other); });
  own.stream->waits.emplace_back(own.position, other);
}

void want_all() {
  for (CUstream_st& stream : machine().streams) want(end_of(&stream));
}

void await(Lock& lock, const std::function<bool()>& condition) {
  machine().changed.wait(lock, condition);
}

bool await(Lock& lock, const std::function<bool()>& condition, int seconds) {
  return machine().changed.wait_for(lock, std::chrono::seconds(seconds), condition);
}

bool all_are_done() {
  for (const CUstream_st& stream : machine().streams) {
    if (stream.done < stream.wanted || !stream.goals.empty()) return false;
  }
  return true;
}

void count(const std::string& what, std::size_t amount) { machine().counts[what] += amount; }

std::size_t count_of(const std::string& what) { return machine().counts[what]; }

int bus_of(int device) { return setting("STANDIN_MIG", 0) ? 0 : device; }

void announce() {
  ++machine().changes;
  machine().changed.notify_all();
}

CUdeviceptr allocate(std::size_t bytes, CUstream stream) {
  const CUdeviceptr address = machine().next;
  machine().next += (bytes / kAlignment + 2) * kAlignment;
  Allocation& allocation = machine().memory[address] = {bytes};
  enqueue(stream, [&allocation] { return (allocation.data = rubbish(allocation.bytes)), true; });
  return address;
}

void release(CUdeviceptr address, CUstream stream) {
  enqueue(stream, [address] {
    const auto node = machine().memory.extract(address);
    if (!node || !node.mapped().data) fail("memory was freed twice, or before it was allocated");
    std::free(node.mapped().data);
    return true;
  });
}

void* allocate_pinned(std::size_t bytes) {
  std::byte* data = rubbish(bytes);
  machine().memory[reinterpret_cast<CUdeviceptr>(data)] = {bytes, data};
  return data;
}

std::byte* reach(const void* pointer, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  const auto found = machine().memory.lower_bound(address);
  if (found != machine().memory.end() && address < found->first + found->second.bytes) {
    const auto& [start, allocation] = *found;
    if (!allocation.data) fail("work ran before its memory was allocated: a wait is missing");
    if (address + bytes > start + allocation.bytes) fail("work ran past the end of its memory");
    return allocation.data + (address - start);
  }
  if (address - machine().first < kAddressSpace) fail("work ran after its memory was freed");
  if (!machine().admits_host_memory) fail("work reached host memory that is not pinned");
  return reinterpret_cast<std::byte*>(address);
}

std::size_t allocated_bytes() {
  std::size_t bytes = 0;
  for (const auto& [address, allocation] : machine().memory) {
    if (address - machine().first < kAddressSpace) bytes += allocation.bytes;
  }
  return bytes;
}

void admit_host_memory() { machine().admits_host_memory = true; }

int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : otherwise;
}

void fail(const std::string& reason) {
  std::fprintf(stderr, "stand-in GPU: %s\n", reason.c_str());
  std::_Exit(86);
}

}  // namespace standin
