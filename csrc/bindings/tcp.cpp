// The TCP mesh, for the bootstrap that has no MPI.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.hpp"
#include "engine/exit.hpp"
#include "transport/tcp/network.hpp"

namespace rondel {
namespace {

struct Listener {
  tcp::Socket socket;
  int port = 0;
};

struct MeshRef {
  std::shared_ptr<tcp::Mesh> mesh;
  int port;
};

std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

tcp::Clock::duration duration_of(double seconds) {
  return std::chrono::ceil<tcp::Clock::duration>(std::chrono::duration<double>(seconds));
}

// A rank may name its port before it knows the secret. Callers wait in the kernel until then.
Listener listen_at(const std::string& address, int port) {
  try {
    tcp::Socket socket = tcp::Socket::listen({address, port});
    port = socket.port();
    return {std::move(socket), port};
  } catch (const tcp::Broken& broken) {
    errno = broken.number;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

MeshRef open_mesh(const nb::bytes& secret, int rank, int ranks, Listener* listener) {
  Listener own = listener ? std::move(*listener) : Listener{};
  return {tcp::Mesh::open(text_of(secret), rank, ranks, std::move(own.socket)), own.port};
}

void post(const MeshRef& self, int peer, std::uint64_t channel, int tag, nb::handle data) {
  Py_buffer view;
  if (PyObject_GetBuffer(data.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&view, PyBuffer_Release);
  const nb::gil_scoped_release released;
  self.mesh->post(peer, channel, tag, {static_cast<char*>(view.buf), std::size_t(view.len)});
}

std::optional<std::pair<int, nb::bytes>> take(const MeshRef& self, std::optional<int> peer,
                                              std::uint64_t channel, int tag, double seconds) {
  std::optional<tcp::Mesh::Message> message;
  {
    const nb::gil_scoped_release released;
    message =
        self.mesh->take(peer.value_or(tcp::Mesh::kAnyone), channel, tag, duration_of(seconds));
  }
  if (!message) return std::nullopt;
  return std::pair(message->sender, nb::bytes(message->body.data(), message->body.size()));
}

// Reads a stream as a rank would, and returns each frame as that rank would send it on.
nb::list parse_frames(const std::vector<nb::bytes>& pieces, int ranks) {
  tcp::FrameParser parser(ranks);
  nb::list frames;
  for (const nb::bytes& piece : pieces) {
    for (std::string_view input(piece.c_str(), piece.size()); !input.empty();) {
      if (const std::optional<tcp::Frame> frame = parser.parse(input)) {
        const std::string bytes = tcp::Frame::encode(frame->header, frame->body);
        frames.append(nb::bytes(bytes.data(), bytes.size()));
      }
    }
  }
  return frames;
}

}  // namespace

void bind_tcp(nb::module_& module) {
  using namespace nb::literals;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  using Ranks = std::vector<int>;

  nb::class_<Listener>(module, "Listener")
      .def("__init__", [](Listener* self, const std::string& address,
                          int port) { new (self) Listener(listen_at(address, port)); })
      .def_ro("port", &Listener::port);

  nb::class_<MeshRef>(module, "Mesh")
      .def(
          "__init__",
          [](MeshRef* self, const nb::bytes& secret, int rank, int ranks, Listener* listener) {
            new (self) MeshRef(open_mesh(secret, rank, ranks, listener));
          },
          "secret"_a, "rank"_a, "ranks"_a, "listener"_a.none())
      .def_ro("port", &MeshRef::port)
      .def("introduce",
           [](const MeshRef& self, int peer, std::string hostname, const std::string& address,
              int port) { self.mesh->introduce(peer, std::move(hostname), {address, port}); })
      .def("post", &post)
      .def("take", &take, "peer"_a.none(), "channel"_a, "tag"_a, "seconds"_a = 0.0)
      .def(
          "flush", [](const MeshRef& self, double limit) { self.mesh->flush(duration_of(limit)); },
          WithoutGil())
      .def("check", [](const MeshRef& self, const Ranks& ranks) { self.mesh->check(ranks); })
      .def(
          "rest", [](const MeshRef& self, bool is_resting) { self.mesh->rest(is_resting); },
          "is_resting"_a)
      .def(
          "abort", [](const MeshRef& self, int status) { self.mesh->abort(status); }, WithoutGil())
      .def("abort_at_sudden_exits",
           [](const MeshRef& self) {
             SuddenExit::end_job_with([mesh = self.mesh, owner = getpid()](int status) {
               if (getpid() == owner) mesh->abort(status);
             });
           })
      .def(
          "close", [](const MeshRef& self) { self.mesh->close(); }, WithoutGil())
      .def("network",
           [](const MeshRef& self, std::uint64_t channel, Ranks ranks, Ranks world, int flows) {
             return Shared<Network>{
                 std::make_shared<tcp::TcpNetwork>(self.mesh, channel, ranks, world, flows)};
           });

  module.attr("MOST_FRAME_BYTES") = tcp::Frame::kMostBytes;
  module.def("probe", [](const nb::bytes& secret, int rank, const std::string& address, int port,
                         double seconds) {
    const std::string key = text_of(secret);
    const nb::gil_scoped_release released;
    return tcp::probe(key, rank, {address, port}, duration_of(seconds));
  });
  module.def("socket_statistics", [] {
    const tcp::Statistics& all = tcp::statistics();
    return std::map<std::string, std::uint64_t>{
        {"open", all.open}, {"opened", all.opened}, {"control_bytes", all.control_bytes}};
  });
  module.def("parse_frames", &parse_frames);
}

}  // namespace rondel
