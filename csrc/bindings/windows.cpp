#include <nanobind/ndarray.h>

#include "bindings/group.hpp"

namespace rondel {

void bind_windows(nb::module_& module) {
  module.def("window_bytes", &Window::memory_bytes);
  module.def("open_window", [](const Shared<Engine>& engine, const Shared<SharedMemory>& memory,
                               std::uint64_t id, int own, int ranks, std::size_t bytes) {
    struct Slice {
      // A forked child shares the pages with its parent, and must leave them.
      ~Slice() {
        if (getpid() == owner) window->give_up();
      }
      const std::shared_ptr<Window> window;
      const pid_t owner = getpid();
    };
    const auto window = std::make_shared<Window>(memory.pointer, id, own, ranks);
    const nb::capsule slice(new Slice{window},
                            [](void* dropped) noexcept { delete static_cast<Slice*>(dropped); });
    {
      const nb::gil_scoped_release released;
      engine.pointer->add_window(window);
      window->populate(bytes);
    }
    return nb::ndarray<nb::numpy, std::uint8_t>(window->own_slice(), {bytes}, slice);
  });
}

}  // namespace rondel
