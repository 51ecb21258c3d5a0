#include "transport/tcp/mesh.hpp"

#include <sys/eventfd.h>

#include <cstdio>

#include "device/error.hpp"
#include "device/thread.hpp"

namespace rondel::tcp {
namespace {

using namespace std::chrono_literals;

// The epoll's other tags are the descriptors of control connections.
constexpr int kAlarm = -1, kSwitchboard = -2, kFlow = -3;
constexpr Clock::duration kTimeForTheCause = 250ms;
// A launcher blames the rank that it sees end first, and may look only ten times a second.
constexpr Clock::duration kTimeForTheLauncher = 1s;
constexpr Clock::time_point kNever = Clock::time_point::max();

std::string seen_by(int witness, const std::string& problem) {
  return "rank " + std::to_string(witness) + " " + problem;
}

std::string connection_lost(int witness, const Broken& broken) {
  const std::string why = broken.number ? std::string(" (") + broken.what() + ")" : "";
  return seen_by(witness, "has lost its connection" + why);
}

}  // namespace

Mesh::Mesh(std::string secret, int rank, int ranks, Socket listener)
    : rank_(rank),
      ranks_(ranks),
      alarm_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
      switchboard_(
          std::make_unique<Switchboard>(std::move(secret), rank, ranks, std::move(listener))) {
  epoll_.watch(alarm_, EPOLLIN, kAlarm);
  epoll_.watch(switchboard_->descriptor(), EPOLLIN, kSwitchboard);
}

std::shared_ptr<Mesh> Mesh::open(std::string secret, int rank, int ranks, Socket listener) {
  const std::shared_ptr<Mesh> mesh(new Mesh(std::move(secret), rank, ranks, std::move(listener)));
  mesh->thread_ = start_thread("rondel-tcp", [mesh] {
    epoll_event room[64];
    std::unique_lock lock(mesh->mutex_);
    while (mesh->switchboard_) {
      const Clock::time_point next =
          std::min({mesh->switchboard_->deadline(), mesh->suspicion_.time, mesh->abort_.time});
      lock.unlock();
      const std::span<epoll_event> events = mesh->epoll_.wait(room, next - Clock::now());
      lock.lock();
      try {
        if (mesh->switchboard_) mesh->serve(events);
      } catch (const std::exception& error) {
        mesh->lose(mesh->rank_, std::string("its TCP thread failed: ") + error.what());
      }
    }
  });
  return mesh;
}

void Mesh::close() {
  {
    const std::lock_guard lock(mutex_);
    if (!switchboard_) return;
    wake();
    switchboard_.reset();
    peers_.clear();
    connections_.clear();
    flows_.clear();
  }
  thread_.join();
  ::close(alarm_);
}

void Mesh::serve(std::span<const epoll_event> events) {
  const Clock::time_point now = Clock::now();
  bool has_calls = now >= switchboard_->deadline();
  for (const epoll_event& event : events) {
    const int tag = event.data.fd;
    if (tag == kFlow) ring();
    if (eventfd_t count; tag == kAlarm) eventfd_read(alarm_, &count);
    has_calls |= tag == kSwitchboard;
    if (tag < 0) continue;
    if (event.events & EPOLLOUT) write(peers_[connections_.at(tag).peer]);
    if (event.events != EPOLLOUT) read(tag);
  }
  if (has_calls) {
    for (Switchboard::Outcome& outcome : switchboard_->advance()) adopt(std::move(outcome));
  }
  if (now >= suspicion_.time) {
    const Frame frame = std::exchange(suspicion_, {}).frame;
    if (!peers_[frame.header.rank].is_resting) lose(frame.header.rank, frame.body);
  }
  if (now >= abort_.time) obey_abort();
}

void Mesh::adopt(Switchboard::Outcome outcome) {
  const Errand& errand = outcome.errand;
  const int rank = errand.from == rank_ ? errand.to : errand.from;
  Peer& peer = peers_[rank];
  if (errand.kind == Errand::Kind::Data) {
    if (!outcome.socket) return lose(rank, seen_by(rank_, outcome.problem));
    flows_[{rank, errand.channel, errand.flow}] = std::move(outcome.socket);
    return ring();
  }
  if (!outcome.socket) return end(rank, seen_by(rank_, outcome.problem));
  const int descriptor = outcome.socket.descriptor();
  epoll_.watch(descriptor, EPOLLIN, descriptor);
  Connection connection{std::move(outcome.socket), rank, FrameParser(ranks_)};
  Connection& adopted = connections_.emplace(descriptor, std::move(connection)).first->second;
  ++peer.connections;
  if (peer.route || !peer.ending.empty()) return;
  peer.route = &adopted;
  if (is_resting_) peer.outbox.push_back(Frame::encode({Frame::Kind::Resting}));
  for (const Loss& loss : losses_)
    peer.outbox.push_back(Frame::encode({Frame::Kind::Lost, loss.rank}, loss.how));
  write(peer);
}

void Mesh::read(int descriptor) {
  Connection& connection = connections_.at(descriptor);
  try {
    std::string_view input(scratch_.get(),
                           connection.socket.receive(scratch_.get(), kScratchBytes));
    statistics().control_bytes += input.size();
    while (!input.empty()) {
      if (auto frame = connection.parser.parse(input)) handle(std::move(*frame), connection);
    }
  } catch (const Broken& broken) {
    const int rank = connection.peer;
    Peer& peer = peers_[rank];
    const std::string how = connection_lost(rank_, broken);
    if (peer.route == &connection) {
      peer.route = nullptr;
      lose_soon(rank, how);  // in case the other connection lasts
    }
    --peer.connections;
    epoll_.forget(descriptor);
    connections_.erase(descriptor);
    end(rank, how);
  }
}

void Mesh::handle(Frame frame, Connection& connection) {
  const Frame::Header header = frame.header;
  switch (header.kind) {
    case Frame::Kind::Message:
      inbox_[{header.channel, header.tag, connection.peer}].push_back(std::move(frame.body));
      return changed_.notify_all();
    case Frame::Kind::Resting:
    case Frame::Kind::Working:
      peers_[connection.peer].is_resting = header.kind == Frame::Kind::Resting;
      return connection.socket.acknowledge_now();  // The sender is in `flush`.
    case Frame::Kind::Lost:
      return lose(header.rank, frame.body);
    case Frame::Kind::Abort:
      connection.socket.acknowledge_now();
      if (std::exchange(has_spread_abort_, true)) return;
      spread(Frame::encode(header));
      if (!is_resting_) abort_ = {Clock::now() + kTimeForTheLauncher, std::move(frame)};
  }
}

// A connection has ended or has failed. The peer's last frames may still be on another.
void Mesh::end(int rank, std::string how) {
  Peer& peer = peers_[rank];
  if (peer.connections > 0) return;
  peer.outbox.clear();
  peer.ending = std::move(how);
  if (!peer.is_resting) lose(rank, peer.ending);
  changed_.notify_all();
}

void Mesh::lose(int rank, const std::string& how) {
  // After an abort ranks end one by one, and an error about each would bury the cause.
  if (abort_.time != kNever || std::exchange(peers_[rank].is_lost, true)) return;
  losses_.push_back({rank, how});
  has_losses_.store(true, std::memory_order_relaxed);
  spread(Frame::encode({Frame::Kind::Lost, rank}, how));
  changed_.notify_all();
  ring();
}

void Mesh::lose_soon(int rank, const std::string& how) {
  if (suspicion_.time != kNever || peers_[rank].is_resting) return;
  suspicion_ = {Clock::now() + kTimeForTheCause, {{Frame::Kind::Lost, rank}, how}};
  wake();
}

void Mesh::obey_abort() const {
  const Frame::Header& header = abort_.frame.header;
  std::string text = "Rondel: " + name(header.rank, header.rank) + " has ended the job";
  if (!losses_.empty()) text += " after the loss of " + name(losses_[0].rank, losses_[0].rank);
  std::fputs((text + ", so rank " + std::to_string(rank_) + " exits.\n").c_str(), stderr);
  std::_Exit(header.tag);
}

std::string Mesh::name(int rank, int as_rank) const {
  const auto peer = peers_.find(rank);
  const bool is_known = peer != peers_.end() && !peer->second.hostname.empty();
  return "rank " + std::to_string(as_rank) + (is_known ? " on " + peer->second.hostname : "");
}

void Mesh::connect(int rank) {
  Peer& peer = peers_[rank];
  if (peer.route || peer.is_dialled || !peer.endpoint.bytes || !switchboard_) return;
  peer.is_dialled = true;
  switchboard_->dial({rank_, rank, Errand::Kind::Control}, peer.endpoint);
  wake();
}

void Mesh::send(int rank, std::string frame) {
  Peer& peer = peers_[rank];
  if (!peer.ending.empty()) return;
  peer.outbox.push_back(std::move(frame));
  connect(rank);
  if (!peer.is_blocked) write(peer);
}

void Mesh::write(Peer& peer) {
  if (!peer.route) return;
  const Socket& socket = peer.route->socket;
  try {
    while (!peer.outbox.empty()) {
      const std::string_view rest = std::string_view(peer.outbox.front()).substr(peer.written);
      const std::size_t bytes = socket.send(rest.data(), rest.size());
      statistics().control_bytes += bytes;
      peer.written += bytes;
      if (bytes < rest.size()) break;
      peer.outbox.pop_front();
      peer.written = 0;
    }
  } catch (const Broken&) {  // The thread sees the end too, after the peer's last frames.
    peer.outbox.clear();
    peer.written = 0;
  }
  if (std::exchange(peer.is_blocked, !peer.outbox.empty()) == peer.is_blocked) return;
  epoll_.watch(socket.descriptor(), peer.is_blocked ? EPOLLIN | EPOLLOUT : EPOLLIN,
               socket.descriptor());
}

void Mesh::spread(const std::string& frame) {
  for (const auto& [rank, peer] : peers_) {
    if (peer.route) send(rank, frame);
  }
}

void Mesh::ring() {
  for (const std::weak_ptr<Doorbell>& known : doorbells_) {
    if (const std::shared_ptr<Doorbell> doorbell = known.lock()) doorbell->ring();
  }
}

void Mesh::wake() const {
  if (switchboard_) eventfd_write(alarm_, 1);
}

void Mesh::introduce(int peer, std::string hostname, Endpoint endpoint) {
  const std::lock_guard lock(mutex_);
  peers_[peer].hostname = std::move(hostname);
  peers_[peer].endpoint = std::move(endpoint);
}

void Mesh::post(int peer, std::uint64_t channel, int tag, std::string_view body) {
  if (body.size() > Frame::kMostBytes) throw Error("a message is too long for one frame");
  std::string frame = peer == rank_
                          ? std::string(body)
                          : Frame::encode({Frame::Kind::Message, 0, tag, 0, channel}, body);
  const std::lock_guard lock(mutex_);
  if (peer != rank_) return send(peer, std::move(frame));
  inbox_[{channel, tag, peer}].push_back(std::move(frame));
  changed_.notify_all();
}

std::optional<Mesh::Message> Mesh::take(int peer, std::uint64_t channel, int tag,
                                        Clock::duration limit) {
  std::unique_lock lock(mutex_);
  auto queue = inbox_.end();
  const auto has_come = [&] {
    queue = inbox_.lower_bound({channel, tag, peer});
    if (queue == inbox_.end()) return false;
    return queue->first ==
           std::tuple(channel, tag, peer == kAnyone ? std::get<2>(queue->first) : peer);
  };
  if (!has_come() && (limit <= 0s || !changed_.wait_for(lock, limit, has_come))) {
    if (peer == kAnyone || peer == rank_) return std::nullopt;
    if (const std::string& ending = peers_[peer].ending; !ending.empty()) lose(peer, ending);
    if (limit > 0s) connect(peer);  // Only a connection shows whether a resting peer has exited.
    return std::nullopt;
  }
  Message message{std::get<2>(queue->first), std::move(queue->second.front())};
  queue->second.pop_front();
  if (queue->second.empty()) inbox_.erase(queue);
  return message;
}

// A socket that is closed with unread bytes drops those that it has yet to send.
void Mesh::flush(Clock::duration limit) {
  const auto is_flushed = [](const auto& entry) {
    const Peer& peer = entry.second;
    return peer.is_lost ||
           (peer.outbox.empty() && (!peer.route || peer.route->socket.is_all_acknowledged()));
  };
  const Clock::time_point end = Clock::now() + limit;
  std::unique_lock lock(mutex_);
  while (!std::ranges::all_of(peers_, is_flushed) && Clock::now() < end)
    changed_.wait_for(lock, 200us);
}

void Mesh::check(std::span<const int> ranks) const {
  if (!has_losses_.load(std::memory_order_relaxed)) return;
  const std::lock_guard lock(mutex_);
  for (const Loss& loss : losses_) {
    const int place = int(std::ranges::find(ranks, loss.rank) - ranks.begin());
    if (place == std::ssize(ranks)) continue;
    throw Error(name(loss.rank, place) + " is gone, since " + loss.how +
                    ".\nIt has exited, crashed or been killed, or its host cannot be reached. Its "
                    "own output may say which.",
                Cause::Peer, MissingPeer{place, 0});
  }
}

bool Mesh::is_lost(int peer) const {
  const std::lock_guard lock(mutex_);
  return peers_.contains(peer) && peers_.at(peer).is_lost;
}

void Mesh::rest(bool is_resting) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_resting_, is_resting) == is_resting) return;
  spread(Frame::encode({is_resting ? Frame::Kind::Resting : Frame::Kind::Working}));
}

void Mesh::abort(int status) {
  {
    const std::lock_guard lock(mutex_);
    has_spread_abort_ = true;
    spread(Frame::encode({Frame::Kind::Abort, rank_, status}));
  }
  flush(500ms);
}

Socket Mesh::flow(int peer, std::uint64_t channel, std::uint32_t number) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = flows_.try_emplace({peer, channel, number});
  if (entry->second) return std::move(flows_.extract(entry).mapped());
  if (is_new && peer < rank_ && switchboard_) {
    switchboard_->dial({rank_, peer, Errand::Kind::Data, number, channel}, peers_[peer].endpoint);
    wake();
  }
  return {};
}

void Mesh::listen(const Socket& flow, std::uint32_t events) const {
  epoll_.watch(flow.descriptor(), events | EPOLLONESHOT, kFlow);
}

void Mesh::add_doorbell(std::weak_ptr<Doorbell> doorbell) {
  const std::lock_guard lock(mutex_);
  std::erase_if(doorbells_, [&](const std::weak_ptr<Doorbell>& known) {
    return known.expired() || known.lock() == doorbell.lock();
  });
  doorbells_.push_back(std::move(doorbell));
}

void Mesh::suspect(int peer, const Broken& broken) {
  const std::lock_guard lock(mutex_);
  lose_soon(peer, connection_lost(rank_, broken));
}

}  // namespace rondel::tcp
