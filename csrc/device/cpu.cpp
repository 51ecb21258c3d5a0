#include "device/cpu.hpp"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "device/dispatch.hpp"
#include "device/error.hpp"
#include "device/instructions.hpp"

// A loop may write where it reads, which would fail the compiler's own check for overlap.
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"  // no vector has 128-bit lanes
#define RONDEL_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define RONDEL_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace rondel {
namespace {

// A block of values as a loop sees them: in place, except that float16 goes through float32.
constexpr std::size_t kBlock = 512;

template <class Isa, class T>
struct Window {
  using Seen = T;
  const T* read(const T* in, std::size_t) { return in; }
  T* open(T* out) { return out; }
  void close(T*, std::size_t) {}
};

template <class Isa>
struct Window<Isa, Half> {
  using Seen = float;
  const float* read(const Half* in, std::size_t count) {
    const std::size_t whole = count - count % kHalfLanes;
    Isa::widen(values, in, whole);
    for (std::size_t i = whole; i < count; ++i) values[i] = load(in[i]);
    return values;
  }
  float* open(Half*) { return values; }
  void close(Half* out, std::size_t count) {
    const std::size_t whole = count - count % kHalfLanes;
    Isa::narrow(out, values, whole);
    for (std::size_t i = whole; i < count; ++i) out[i] = store<Half>(values[i]);
  }
  alignas(64) float values[kBlock];
};

template <class Isa>
struct Loops {
  template <class T, class Combination>
  void combine() {
    each<T, T, true>(Combination(kernel));
  }

  template <class From, class To>
  void convert() {
    each<From, To, false>(Convert<From, To>(kernel));
  }

  void refuse() { throw Error("no kernel serves these dtypes"); }

  template <class From, class To, bool Binary, class Function>
  void each(const Function function) {
    constexpr bool halves = std::is_same_v<From, Half> || std::is_same_v<To, Half>;
    for (const Segment& segment : segments) {
      Isa::compiled([segment, function] {
        Window<Isa, From> first, second;
        Window<Isa, To> result;
        const std::size_t stride = halves ? kBlock : segment.count;
        for (std::size_t at = 0; at < segment.count; at += stride) {
          const std::size_t count = std::min<std::size_t>(stride, segment.count - at);
          const auto* a = first.read(static_cast<const From*>(segment.first) + at, count);
          const auto* b =
              Binary ? second.read(static_cast<const From*>(segment.second) + at, count) : a;
          auto* out = result.open(static_cast<To*>(segment.out) + at);
          using Seen = typename Window<Isa, To>::Seen;
          RONDEL_INDEPENDENT
          for (std::size_t i = 0; i < count; ++i) {
            if constexpr (Binary) {
              put(out[i], store<Seen>(function(get(a[i]), get(b[i]))));
            } else {
              put(out[i], store<Seen>(function(get(a[i]))));
            }
          }
          result.close(static_cast<To*>(segment.out) + at, count);
        }
      });
    }
  }

  // The vectoriser gives up on a struct that is copied whole, so bfloat16 goes by its member.
  template <class T>
  static RONDEL_INLINE Math<T> get(const T& in) {
    if constexpr (std::is_same_v<T, BFloat>) {
      return load(BFloat{in.bits});
    } else {
      return in;
    }
  }
  template <class T>
  static RONDEL_INLINE void put(T& out, T value) {
    if constexpr (std::is_same_v<T, BFloat>) {
      out.bits = value.bits;
    } else {
      out = value;
    }
  }

  const Kernel& kernel;
  std::span<const Segment> segments;
};

// torch.set_flush_denormal acts on one thread of one rank. Results must not depend on either.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    if (mode_ & kFlushBits) set_float_mode(mode_ & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (mode_ & kFlushBits) set_float_mode(mode_);
  }

 private:
  const std::uint64_t mode_ = float_mode();
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for_each_instruction_set([&]<class Isa>(Isa) {
    if (Isa::available()) names.push_back(Isa::name);
  });
  return names;
}

void prefer_huge_pages(std::byte* data, std::size_t bytes) {
  constexpr std::uintptr_t kHuge = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t first = (start + kHuge - 1) / kHuge * kHuge,
                       end = (start + bytes) / kHuge * kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

Cpu::Cpu(std::string_view instruction_set, int threads) : team_(threads) {
  for_each_instruction_set([&]<class Isa>(Isa) {
    if (instruction_set != Isa::name || !Isa::available()) return;
    launch_ = [](const Kernel& kernel, std::span<const Segment> segments) {
      dispatch(kernel, Loops<Isa>{kernel, segments});
    };
  });
  if (!launch_) throw Error("this processor lacks " + std::string(instruction_set));
}

Memory Cpu::allocate(std::size_t bytes) {
  static constexpr std::align_val_t kCacheLine{64};
  Memory memory(static_cast<std::byte*>(::operator new(bytes, kCacheLine)),
                [](std::byte* data) { ::operator delete(data, kCacheLine); });
  prefer_huge_pages(memory.get(), bytes);
  return memory;
}

void Cpu::launch(const Kernel& kernel, std::span<const Segment> segments) {
  if (!uses_team_) return launch_alone(kernel, segments);
  constexpr std::size_t kLeastPartBytes = 32 << 10, kPartsForAThread = 4;
  const std::size_t in_size = size_of(kernel.from), out_size = size_of(kernel.to);
  std::size_t total = 0;
  for (const Segment& segment : segments) total += segment.count;
  const std::size_t even = total / (kPartsForAThread * threads()) / kBlock * kBlock;
  const std::size_t length = std::max(kLeastPartBytes / in_size, even);
  launch_alone(kernel, {});  // A kernel that is refused must throw on this thread.
  for_each_part((total + length - 1) / length, [&](std::size_t part) {
    std::size_t skipped = part * length, left = length;
    for (auto each = segments.begin(); each != segments.end() && left > 0; ++each) {
      const std::size_t start = std::min<std::size_t>(skipped, each->count);
      const std::size_t count = std::min<std::size_t>(left, each->count - start);
      skipped -= start;
      left -= count;
      const auto from = [&](const void* data) {
        return data ? static_cast<const std::byte*>(data) + start * in_size : nullptr;
      };
      std::byte* const out = static_cast<std::byte*>(each->out) + start * out_size;
      if (count > 0) run_alone(kernel, {out, from(each->first), from(each->second), count});
    }
  });
}

void Cpu::launch_alone(const Kernel& kernel, std::span<const Segment> segments) const {
  if (only_copies(kernel)) {
    const std::size_t size = size_of(kernel.from);
    for (const Segment& segment : segments) {
      std::memcpy(segment.out, segment.first, segment.count * size);
    }
  } else {
    const KeepSubnormals guard;
    launch_(kernel, segments);
  }
}

}  // namespace rondel
