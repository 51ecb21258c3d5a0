// Some ranks of a mesh, with a channel that keeps their messages apart from all others.
#pragma once

#include "transport/tcp/link.hpp"

namespace rondel::tcp {

class TcpNetwork final : public Network {
 public:
  // Both lists have ranks of the mesh: the network's own, and all those of its world.
  TcpNetwork(std::shared_ptr<Mesh> mesh, std::uint64_t channel, std::vector<int> ranks,
             std::vector<int> world, int flows)
      : mesh_(std::move(mesh)),
        channel_(channel),
        ranks_(std::move(ranks)),
        world_(std::move(world)),
        flows_(flows) {}

  std::unique_ptr<Link> link(int peer, const LinkSetup& setup) override {
    return std::make_unique<TcpLink>(mesh_, ranks_[peer], channel_, flows_, setup);
  }
  bool ring_on_news(std::weak_ptr<Doorbell> doorbell) override {
    mesh_->add_doorbell(std::move(doorbell));
    return true;
  }
  void check() const override { mesh_->check(world_); }
  bool is_lost(int peer) const override { return mesh_->is_lost(ranks_[peer]); }

  // The mesh copies a message as it is posted, and holds it whole when it is taken.
  Request send(int peer, std::span<const std::byte> message) override {
    const auto* const data = reinterpret_cast<const char*>(message.data());
    mesh_->post(ranks_[peer], channel_, 0, {data, message.size()});
    return 0;
  }
  std::optional<Request> receive_any(std::span<std::byte> buffer) override {
    const std::optional<Mesh::Message> message = mesh_->take(Mesh::kAnyone, channel_, 0, {});
    if (!message) return std::nullopt;
    message->body.copy(reinterpret_cast<char*>(buffer.data()), buffer.size());
    return 0;
  }
  bool test(Request) override { return true; }

 private:
  const std::shared_ptr<Mesh> mesh_;
  const std::uint64_t channel_;
  const std::vector<int> ranks_, world_;
  const int flows_;
};

}  // namespace rondel::tcp
