// Every reduction, scaling, cast and copy on a GPU. NVRTC compiles this file at first use.
//
// There is one entry point for each type of input, which branches alike in every thread.
// A launch takes many segments, which is how a bucket's tensors are packed and unpacked at once.
#include "device/cuda/batch.hpp"

namespace rondel {

template <class T, int Lanes>
struct alignas(sizeof(T) * Lanes) Vector {
  T lanes[Lanes];
};

template <class V>
RONDEL_INLINE bool holds_vectors(const void* memory) {
  return reinterpret_cast<unsigned long long>(memory) % sizeof(V) == 0;
}

// This thread's share of its block's tile.
struct Tile {
  template <class T, class Combination>
  RONDEL_INLINE void combine() const {
    const Combination combination(kernel);
    each<T, T, true>([&](T a, T b) { return store<T>(combination(load(a), load(b))); });
  }

  template <class From, class To>
  RONDEL_INLINE void convert() const {
    if constexpr (kSame<From, To> && !Traits<To>::is_float) {  // the host sends copies as integers
      if (only_copies(kernel)) return each<To, To, false>([](To a, To) { return a; });
    }
    const Convert<From, To> conversion(kernel);
    // Integers divide at such length that vectors would gain nothing, and double the compile time.
    each<From, To, false, Traits<From>::is_float>(
        [&](From a, From) { return store<To>(conversion(load(a))); });
  }

  RONDEL_INLINE void refuse() const {}  // the host has refused it already

  template <class From, class To, bool Binary, bool Vectors = true, class Function>
  RONDEL_INLINE void each(Function function) const {
    constexpr Size widest = sizeof(From) < sizeof(To) ? sizeof(To) : sizeof(From);
    constexpr int lanes = kVectorBytes / widest, most = tile_elements(widest);
    using In = Vector<From, lanes>;
    using Out = Vector<To, lanes>;

    const unsigned long long start = 1ull * number * most, left = segment.count - start;
    const int count = left < most ? int(left) : most, thread = int(threadIdx.x);
    To* out = static_cast<To*>(segment.out) + start;
    const From* first = static_cast<const From*>(segment.first) + start;
    const From* second = Binary ? static_cast<const From*>(segment.second) + start : first;

    const bool aligned =
        Vectors && holds_vectors<Out>(out) && holds_vectors<In>(first) && holds_vectors<In>(second);
    const int vectors = aligned ? count / lanes : 0;
    // All loads come before the first store, so that they are in flight together.
    In a[kVectorsPerThread], b[kVectorsPerThread];
#pragma unroll
    for (int turn = 0; turn < kVectorsPerThread; ++turn) {
      const int at = turn * kThreads + thread;
      if (at >= vectors) break;
      a[turn] = reinterpret_cast<const In*>(first)[at];
      b[turn] = Binary ? reinterpret_cast<const In*>(second)[at] : a[turn];
    }
#pragma unroll
    for (int turn = 0; turn < kVectorsPerThread; ++turn) {
      const int at = turn * kThreads + thread;
      if (at >= vectors) break;
      Out result;
#pragma unroll
      for (int lane = 0; lane < lanes; ++lane) {
        result.lanes[lane] = function(a[turn].lanes[lane], b[turn].lanes[lane]);
      }
      reinterpret_cast<Out*>(out)[at] = result;
    }
#pragma unroll 1
    for (int at = vectors * lanes + thread; at < count; at += kThreads) {
      out[at] = function(first[at], second[at]);
    }
  }

  const Kernel& kernel;
  const Segment& segment;
  unsigned number;  // among the segment's tiles
};

template <class T>
RONDEL_INLINE void run(const Batch& batch) {
  int low = 0;
  for (int high = batch.count - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (blockIdx.x < batch.ends[middle]) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const unsigned number = blockIdx.x - (low > 0 ? batch.ends[low - 1] : 0);
  dispatch_from<T>(batch.kernel, Tile{batch.kernel, batch.segments[low], number});
}

#define RONDEL_ENTRY(name, T)                              \
  extern "C" __global__ void __launch_bounds__(kThreads)   \
      rondel_##name(const __grid_constant__ Batch batch) { \
    run<T>(batch);                                         \
  }
RONDEL_TYPES(RONDEL_ENTRY)

}  // namespace rondel
