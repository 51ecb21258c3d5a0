// The calls of NCCL that Rondel makes, defined against the real nccl.h, over Unix sockets.
//
// As in NCCL, a group is one piece of work that ends only when every one of its messages has been
// met, and a non-blocking call returns before its work is on the stream. Calls that do not match
// would hang or corrupt there. Here they end the process. So does whatever else would hang there:
// an abort beside another communicator's kernel, or the end of one that a graph still uses.
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "device/arithmetic.hpp"
#include "graph.hpp"

using namespace standin;

namespace {

using Bytes = std::vector<std::byte>;
using Time = std::chrono::steady_clock;

struct Frame {
  enum Kind { Data, Request, Connection } kind;  // a request says that a receive has begun
  std::size_t bytes;
  char call[96];
};

struct Direction {                  // messages are numbered from 1
  std::size_t queued = 0, met = 0;  // here, and by the peer
  std::map<std::size_t, Point> points;
};

struct Peer {
  int socket = -1;
  Direction out, in;
  std::map<std::size_t, std::pair<std::string, Bytes>> arrived;
  std::set<std::string> offered, accepted;  // kinds of connection: by this rank, and by the peer
};

struct Call {
  std::string name;                                          // with all that ranks must agree on
  std::map<int, std::pair<const void*, std::size_t>> sends;  // by peer
  std::map<int, std::size_t> receives;
  std::function<void(std::map<int, Bytes>&)> finish;
  std::map<int, std::size_t> send_numbers{}, receive_numbers{};
};

}  // namespace

struct ncclComm {
  int rank;
  bool blocking;
  std::vector<Peer> peers;
  ncclResult_t error = ncclSuccess;
  std::function<void()> in_progress{};
  Point last{};
  int polls_left = 0, groups_running = 0, graphs = 0;
  bool finalized = false, ended = false, is_stalled = false, is_in_a_call = false;
};

namespace {

struct Group {
  int depth = 0;
  ncclComm_t comm = nullptr;
  CUstream stream = nullptr;
  std::vector<Call> calls;
  ncclResult_t error = ncclSuccess;
  std::vector<ncclComm_t> aborted;
};
thread_local Group group;
ncclComm_t newest = nullptr;
std::vector<ncclComm_t> communicators;
const char* last_error = "";

bool read_all(int socket, void* data, std::size_t bytes) {
  return bytes == 0 || recv(socket, data, bytes, MSG_WAITALL) == ssize_t(bytes);
}

// Work runs with the lock held, and the peer's listener needs its own. So frames go from a thread.
struct Outbox {
  Outbox() {
    std::thread([this] {
      for (Lock lock = enter();; lock.lock()) {
        await(lock, [&] { return !frames.empty(); });
        const auto& [socket, bytes] = frames.front();
        lock.unlock();
        send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
        const Lock again = enter();
        frames.pop_front();
      }
    }).detach();
  }
  std::deque<std::pair<int, Bytes>> frames;
};

void post(const Peer& peer, const std::string& name, Frame::Kind kind, const void* data = nullptr,
          std::size_t bytes = 0) {
  static Outbox& outbox = *new Outbox;
  Frame frame{kind, bytes, {}};
  name.copy(frame.call, sizeof(frame.call) - 1);
  Bytes whole(sizeof(frame) + bytes);
  std::memcpy(whole.data(), &frame, sizeof(frame));
  if (bytes > 0) std::memcpy(whole.data() + sizeof(frame), reach(data, bytes), bytes);
  outbox.frames.emplace_back(peer.socket, std::move(whole));
  announce();
}

// A peer that has got to a message needs this GPU to get there too.
void listen_to(Peer& peer) {
  for (Frame frame; read_all(peer.socket, &frame, sizeof(frame));) {
    Bytes data(frame.bytes);
    if (!read_all(peer.socket, data.data(), data.size())) return;
    const Lock lock = enter();
    announce();
    if (frame.kind == Frame::Connection) {
      peer.accepted.insert(frame.call);
      continue;
    }
    Direction& direction = frame.kind == Frame::Request ? peer.out : peer.in;
    ++direction.met;
    if (frame.kind == Frame::Data) peer.arrived[direction.met] = {frame.call, std::move(data)};
    if (const auto point = direction.points.extract(direction.met)) want(point.mapped());
  }
}

void connect_all(ncclComm_t comm, const std::string& folder, int device) {
  const auto address = [&](int rank) {
    sockaddr_un found{AF_UNIX, {}};
    (folder + "/" + std::to_string(rank)).copy(found.sun_path, sizeof(found.sun_path) - 1);
    return found;
  };
  const int ranks = int(comm->peers.size()), listener = socket(AF_UNIX, SOCK_STREAM, 0);
  const sockaddr_un own = address(comm->rank);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&own), sizeof(own)) ||
      listen(listener, ranks)) {
    fail("ncclCommInitRank: a rank is taken twice, or the id is not rank 0's");
  }
  for (int other = 0; other < ranks; ++other) {
    if (other == comm->rank) continue;
    const bool calls = other < comm->rank;
    const int line = calls ? socket(AF_UNIX, SOCK_STREAM, 0) : accept(listener, nullptr, nullptr);
    const sockaddr_un theirs = address(other);
    while (calls && connect(line, reinterpret_cast<const sockaddr*>(&theirs), sizeof(theirs)))
      usleep(1000);
    int hello[2] = {comm->rank, bus_of(device)};
    send(line, hello, sizeof(hello), MSG_NOSIGNAL);
    read_all(line, hello, sizeof(hello));
    Peer& peer = comm->peers.at(hello[0]);
    peer.socket = line;
    std::thread(listen_to, std::ref(peer)).detach();
    if (hello[1] == bus_of(device) && !std::getenv("NCCL_HOSTID")) {
      last_error = "Duplicate GPU detected";
      comm->error = ncclInvalidUsage;
    }
  }
  close(listener);
  unlink(own.sun_path);
  rmdir(folder.c_str());  // the last rank succeeds
}

bool is_met(ncclComm_t comm, const Call& call, Time::time_point start) {
  const auto waits = [&](const char* what, int peer) {
    if (Time::now() - start < std::chrono::seconds(setting("STANDIN_PATIENCE", 60))) return false;
    fail("rank " + std::to_string(peer) + " never met " + what + " (" + call.name + ")");
  };
  for (const auto& [peer, number] : call.send_numbers) {
    if (comm->peers[peer].out.met < number) return waits("a send", peer);
  }
  for (const auto& [peer, number] : call.receive_numbers) {
    if (comm->peers[peer].in.met < number) return waits("a receive", peer);
  }
  return true;
}

void complete(ncclComm_t comm, const Call& call) {
  std::map<int, Bytes> received;
  for (const auto& [peer, number] : call.receive_numbers) {
    auto [name, data] = std::move(comm->peers[peer].arrived.extract(number).mapped());
    if (name != call.name) fail("calls in the wrong order: " + call.name + " met " + name);
    received[peer] = std::move(data);
  }
  call.finish(received);
}

// A communicator's kernels run in the order of their launches, whatever their streams.
void launch(ncclComm_t comm, CUstream stream, std::vector<Call> calls) {
  if (comm->last.stream && comm->last.stream != resolve(stream)) enqueue_wait(stream, comm->last);
  const Point point{end_of(stream).stream, end_of(stream).position + 1};
  comm->last = point;
  bool is_wanted = false;
  const auto number = [&](Direction& direction) {
    is_wanted |= ++direction.queued <= direction.met;
    if (direction.queued > direction.met) direction.points[direction.queued] = point;
    return direction.queued;
  };
  for (Call& call : calls) {
    for (const auto& [peer, data] : call.sends)
      call.send_numbers[peer] = number(comm->peers.at(peer).out);
    for (const auto& [peer, bytes] : call.receives)
      call.receive_numbers[peer] = number(comm->peers.at(peer).in);
  }
  ++comm->groups_running;
  enqueue(stream, [comm, calls, start = Time::time_point()]() mutable {
    if (comm->ended) return true;
    if (comm->error != ncclSuccess || comm->is_stalled)
      return false;  // only an abort frees the stream
    if (start == Time::time_point()) {
      start = Time::now();
      for (const Call& call : calls) {
        for (const auto& [peer, data] : call.sends)
          post(comm->peers[peer], call.name, Frame::Data, data.first, data.second);
        for (const auto& [peer, bytes] : call.receives)
          post(comm->peers[peer], call.name, Frame::Request);
      }
    }
    for (const Call& call : calls) {
      if (!is_met(comm, call, start)) return false;
    }
    for (const Call& call : calls) complete(comm, call);
    --comm->groups_running;
    return true;
  });
  if (is_wanted) want(point);
}

// The first message between two ranks, and the first collective, block until both have made it.
void connect_lazily(Lock& lock, ncclComm_t comm, const std::vector<Call>& calls) {
  const std::string kind = calls.front().name.starts_with("nccl") ? "a collective" : "a send";
  std::set<int> peers;
  for (const Call& call : calls) {
    for (const auto& [peer, data] : call.sends) peers.insert(peer);
    for (const auto& [peer, bytes] : call.receives) peers.insert(peer);
  }
  for (const int peer : peers) {
    if (comm->peers.at(peer).offered.insert(kind).second)
      post(comm->peers[peer], kind, Frame::Connection);
  }
  comm->is_in_a_call = true;
  if (setting("STANDIN_NCCL_HANGS", 0)) await(lock, [] { return false; });
  for (const int peer : peers) {
    if (!await(
            lock, [&] { return comm->peers[peer].accepted.contains(kind); },
            setting("STANDIN_PATIENCE", 60)))
      fail("rank " + std::to_string(peer) + " never met " + kind + ", to connect");
  }
  comm->is_in_a_call = false;
}

void require_no_graph(ncclComm_t comm) {
  if (comm->graphs > 0)
    fail("NCCL would wait until a graph that uses the communicator is destroyed");
}

void end(ncclComm_t comm) {
  require_no_graph(comm);
  if (comm->is_in_a_call) fail("a communicator was ended while another thread was in a call");
  if (std::exchange(comm->ended, true)) fail("a communicator was ended twice");
  for (const Peer& peer : comm->peers) shutdown(peer.socket, SHUT_RD);
  announce();
}

void abort_together(const std::vector<ncclComm_t>& aborted) {
  const Lock lock = enter();
  for (const ncclComm_t comm : aborted) end(comm);
  count("aborts");
  for (const ncclComm_t other : communicators) {
    if (!other->ended && other->groups_running > 0)
      fail("an abort would wait for another communicator's kernel");
  }
}

ncclResult_t begin(ncclComm_t comm, std::function<void()> action) {
  if (comm->blocking) return action(), comm->error;
  comm->in_progress = std::move(action);
  comm->polls_left = 2;
  return ncclInProgress;
}

void require_ready(ncclComm_t comm) {
  if (comm->ended) fail("a communicator was used after its end");
  if (comm->in_progress) fail("calls in the wrong order: the one before is still in progress");
}

ncclResult_t add(ncclComm_t comm, CUstream stream, Call call) {
  ncclGroupStart();
  {
    const Lock lock = enter();
    require_ready(comm);
    if (comm->finalized) fail("a communicator was used after ncclCommFinalize");
    if (!group.calls.empty() && (group.comm != comm || group.stream != stream))
      fail("a mixed group");
    if (setting("STANDIN_NCCL_REFUSES", 0)) group.error = ncclSystemError;
    count(call.name.substr(0, call.name.find(' ')));
    if (resolve(stream)->graph) call.name += " in a graph";
    group.comm = comm;
    group.stream = stream;
    group.calls.push_back(std::move(call));
  }
  return ncclGroupEnd();
}

template <class Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  // clang-format off
  switch (type) {
    case ncclInt8:     return visit(int8_t());
    case ncclUint8:    return visit(uint8_t());
    case ncclInt32:    return visit(int32_t());
    case ncclUint32:   return visit(uint32_t());
    case ncclInt64:    return visit(0ll);
    case ncclUint64:   return visit(0ull);
    case ncclFloat16:  return visit(rondel::Half());
    case ncclBfloat16: return visit(rondel::BFloat());
    case ncclFloat32:  return visit(0.f);
    case ncclFloat64:  return visit(0.);
    default:           fail("an unknown type");
  }
  // clang-format on
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  return count * with_type(type, [](auto value) { return sizeof(value); });
}

// With NCCL's weaknesses: an average multiplies first, by a rounded 1/n, and a NaN can get lost.
void reduce(std::map<int, Bytes>& parts, void* to, std::size_t count, ncclDataType_t type,
            ncclRedOp_t op) {
  with_type(type, [&]<class T>(T) {
    using rondel::load, rondel::store;
    using M = rondel::Math<T>;
    using Wrapping = std::conditional_t<std::is_integral_v<T>, unsigned long long, M>;
    if (op == ncclAvg && std::is_integral_v<T>) fail("ncclAvg overflows on integers");
    const M share = op == ncclAvg ? load(store<T>(M(1.0 / parts.size()))) : M(1);
    T* out = reinterpret_cast<T*>(reach(to, count * sizeof(T)));
    for (const auto& [rank, part] : parts) {
      for (std::size_t i = 0; i < count; ++i) {
        const M a = load(out[i]),
                b = load(store<T>(M(load(reinterpret_cast<const T*>(part.data())[i]) * share)));
        out[i] = store<T>(rank == 0        ? b
                          : op == ncclMin  ? (b < a ? b : a)
                          : op == ncclMax  ? (b > a ? b : a)
                          : op == ncclProd ? M(Wrapping(a) * Wrapping(b))
                                           : M(Wrapping(a) + Wrapping(b)));
      }
    }
  });
}

// Every rank sends every other `bytes`, from `stride` further on for each.
ncclResult_t collective(const char* name, std::initializer_list<long> options, const void* from,
                        std::size_t bytes, std::size_t stride, ncclComm_t comm, CUstream stream,
                        std::function<void(std::map<int, Bytes>&)> finish) {
  const auto part = [=](int rank) { return static_cast<const char*>(from) + rank * stride; };
  Call call{name, {}, {}, [=](std::map<int, Bytes>& parts) {
              const std::byte* own = reach(part(comm->rank), bytes);
              parts[comm->rank].assign(own, own + bytes);
              finish(parts);
            }};
  for (const long option : options) call.name += " " + std::to_string(option);
  for (int peer = 0; peer < int(comm->peers.size()); ++peer) {
    if (peer == comm->rank) continue;
    call.sends[peer] = {part(peer), bytes};
    call.receives[peer] = bytes;
  }
  return add(comm, stream, std::move(call));
}

void copy(void* to, const Bytes& from) {
  if (!from.empty()) std::memcpy(reach(to, from.size()), from.data(), from.size());
}

}  // namespace

// The network fails: NCCL's kernels stall, and its threads report it.
extern "C" void standin_break_network() {
  const Lock lock = enter();
  last_error = "a stand-in's cable was cut";
  newest->error = ncclRemoteError;
}

// The network goes silent: NCCL's kernels stall, and nothing reports it.
extern "C" void standin_stall_network() {
  const Lock lock = enter();
  for (const ncclComm_t comm : communicators) comm->is_stalled = true;
}

extern "C" const char* standin_communicator() {
  return !newest ? "none" : !newest->ended ? "open" : newest->finalized ? "destroyed" : "aborted";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = setting("STANDIN_NCCL_VERSION", NCCL_VERSION_CODE);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError    ? "remote process exited or there was a network error"
         : result == ncclInvalidUsage ? "invalid usage"
                                      : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {"/tmp/standin-nccl-XXXXXX"};
  return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config && config->magic != 0xcafebeef) return ncclInvalidArgument;
  const ncclComm_t comm = *made =
      new ncclComm{rank, setting("NCCL_COMM_BLOCKING", !config || config->blocking) != 0,
                   std::vector<Peer>(ranks)};
  connect_all(comm, id.internal, current_device());
  const Lock lock = enter();
  if (config) newest = comm;
  communicators.push_back(comm);
  return begin(comm, [] {});
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(made, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Lock lock = enter();
  if (comm->ended) fail("a communicator was used after its end");
  if (comm->in_progress && --comm->polls_left == 0) std::exchange(comm->in_progress, nullptr)();
  *state = comm->in_progress ? ncclInProgress : comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const Lock lock = enter();
  require_ready(comm);
  require_no_graph(comm);
  return begin(comm, [comm] { comm->finalized = true; });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  ncclGroupStart();
  group.aborted.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const Lock lock = enter();
  require_ready(comm);
  if (comm->groups_running > 0) fail("a communicator was destroyed with work on its stream");
  for (const Peer& peer : comm->peers) {
    if (!peer.arrived.empty()) fail("a send was never received");
  }
  end(comm);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++group.depth, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return group.error;
  const Group ended = std::exchange(group, {});
  if (!ended.aborted.empty()) abort_together(ended.aborted);
  if (ended.calls.empty() || ended.error != ncclSuccess) return ended.error;
  Lock lock = enter();
  if (ended.comm->error != ncclSuccess) return ended.comm->error;
  count("groups");
  if (gettid() != getpid()) count("groups on other threads");
  if (ended.comm->blocking) connect_lazily(lock, ended.comm, ended.calls);
  if (const CUgraph graph = resolve(ended.stream)->graph) {
    ++ended.comm->graphs;
    graph->destructors.push_back([comm = ended.comm] { --comm->graphs; });
  }
  const ncclResult_t result = begin(ended.comm, [ended] {
    Lock unused;  // the caller holds the lock, and a launch never waits
    submit(unused, ended.stream, [ended](Lock&) { launch(ended.comm, ended.stream, ended.calls); });
  });
  if (resolve(ended.stream)->is_host)
    await(lock, [point = end_of(ended.stream)] { return want(point); });
  return result;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return add(comm, stream,
             {"message of " + std::to_string(bytes), {{peer, {from, bytes}}}, {}, [](auto&) {}});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return add(comm, stream,
             {"message of " + std::to_string(bytes), {}, {{peer, bytes}}, [=](auto& parts) {
                copy(to, parts[peer]);
              }});
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclAllReduce", {long(count), type, op}, from, bytes_of(count, type), 0, comm,
                    stream, [=](auto& parts) { reduce(parts, to, count, type, op); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return collective("ncclReduceScatter", {long(count), type, op}, from, bytes, bytes, comm, stream,
                    [=](auto& parts) { reduce(parts, to, count, type, op); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("ncclBroadcast", {long(count), type, root}, from, bytes_of(count, type), 0,
                    comm, stream, [=](auto& parts) { copy(to, parts.at(root)); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  return collective("ncclAllGather", {long(count), type}, from, bytes, 0, comm, stream,
                    [=](auto& parts) {
                      for (const auto& [rank, part] : parts)
                        copy(static_cast<char*>(to) + rank * bytes, part);
                    });
}
