#include "transport/windows.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

namespace rondel {
namespace {

// Older C libraries lack these names, and older kernels refuse the advice.
constexpr int kPopulateWrite = 23, kCollapse = 25;

// Slices of this size begin at multiples of it.
std::size_t grain_of(std::size_t slice_bytes) {
  return slice_bytes >= kHugePageBytes / 2 ? kHugePageBytes : getpagesize();
}

int count_forks() {
  static std::atomic<int> forks = 0;
  [[maybe_unused]] static const int watches = pthread_atfork([] { ++forks; }, nullptr, nullptr);
  return forks;
}

}  // namespace

// The last page counts the ranks that have given the window up.
std::size_t Window::memory_bytes(int ranks, std::size_t slice_bytes) {
  const std::size_t grain = grain_of(slice_bytes);
  return ranks * ((slice_bytes + grain - 1) / grain * grain) + getpagesize();
}

Window::Window(std::shared_ptr<SharedMemory> memory, std::uint64_t id, int own, int ranks)
    : memory_(std::move(memory)),
      id_(id),
      own_(own),
      ranks_(ranks),
      stride_((memory_->bytes() - getpagesize()) / ranks),
      earlier_forks_(count_forks()) {}

bool Window::is_own(Piece piece) const {
  return own_slice() <= piece.data() && piece.data() + piece.size() <= own_slice() + stride_;
}

void Window::populate(std::size_t bytes) {
  // Shared memory rarely gets huge pages by itself. One small page is enough to ask for each.
  for (std::size_t at = 0; at + kHugePageBytes <= bytes; at += kHugePageBytes) {
    own_slice()[at] = std::byte();
    if (madvise(own_slice() + at, kHugePageBytes, kCollapse) != 0) break;
  }
  if (madvise(own_slice(), bytes, kPopulateWrite) != 0 && errno != EINVAL) throw std::bad_alloc();
}

void Window::withdraw() {
  if (std::exchange(is_withdrawn_, true)) return;
  void* const copy =
      mmap(nullptr, stride_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return;
  std::memcpy(copy, own_slice(), stride_);
  mremap(copy, stride_, stride_, MREMAP_MAYMOVE | MREMAP_FIXED, own_slice());
}

void Window::give_up() {
  if (count_forks() == earlier_forks_) madvise(own_slice(), stride_, MADV_REMOVE);
  given_up().fetch_add(1);
}

void Windows::add(std::shared_ptr<Window> window) {
  std::erase_if(by_id_, [&](const auto& entry) {
    const bool is_spent = entry.second->is_given_up_by_all();
    if (is_spent) by_address_.erase(entry.second->own_slice());
    return is_spent;
  });
  by_address_[window->own_slice()] = window.get();
  by_id_[window->id()] = std::move(window);
}

void Windows::withdraw(Range data) {
  for (; data.bytes() > 0; data.skip(data.head().size())) {
    if (const Window* window = holding({data.head().data(), data.head().size()}))
      by_id_.at(window->id())->withdraw();
  }
}

const Window* Windows::holding(Range range) const {
  if (by_address_.empty() || !range.contiguous()) return nullptr;
  const auto after = by_address_.upper_bound(range.head().data());
  if (after == by_address_.begin()) return nullptr;
  const Window* const window = std::prev(after)->second;
  return window->is_own(range.head()) ? window : nullptr;
}

}  // namespace rondel
