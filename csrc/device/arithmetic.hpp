// The arithmetic of one element, which every device shares, so that all give the same bits.
//
// Every combination is commutative down to the bit: NaNs come out in one form, and min and max
// order -0 below +0. Two ranks that combine the same pair therefore agree, whichever they put
// first.
#pragma once

#include "device/kernel.hpp"

#ifdef __CUDA_ARCH__
#define RONDEL_INLINE __forceinline__
#else
#define RONDEL_INLINE inline __attribute__((always_inline))
#endif

namespace rondel {

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};
using Int128 = __int128;
using UInt128 = unsigned __int128;

// Math is the type that arithmetic is done in. Bits is an unsigned integer at least as wide: it
// holds a float's bits, or wraps round where a signed integer would overflow.
template <class M, class B, bool Float>
struct Properties {
  using Math = M;
  using Bits = B;
  static constexpr bool is_float = Float;
};
template <class T>
struct Traits : Properties<T, unsigned, false> {};
template <>
struct Traits<long long> : Properties<long long, unsigned long long, false> {};
template <>
struct Traits<unsigned long long> : Properties<unsigned long long, unsigned long long, false> {};
template <>
struct Traits<Int128> : Properties<Int128, UInt128, false> {};
template <>
struct Traits<float> : Properties<float, unsigned, true> {};
template <>
struct Traits<double> : Properties<double, unsigned long long, true> {};
template <>
struct Traits<Half> : Traits<float> {};
template <>
struct Traits<BFloat> : Traits<float> {};

template <class T>
using Math = typename Traits<T>::Math;
template <class T>
using Bits = typename Traits<T>::Bits;

template <class To, class From>
RONDEL_INLINE To reinterpret(From from) {
#ifdef __CUDA_ARCH__
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

template <class F>
RONDEL_INLINE F one_nan() {
  return reinterpret<F>(Bits<F>(~Bits<F>(0) >> 1));
}

template <class F>
RONDEL_INLINE F settle(F value) {
  return value == value ? value : one_nan<F>();
}

template <class T>
RONDEL_INLINE T load(T value) {
  return value;
}

RONDEL_INLINE float load(BFloat value) { return reinterpret<float>(unsigned(value.bits) << 16); }

RONDEL_INLINE float load(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  const unsigned sign = unsigned(value.bits & 0x8000) << 16;
  const unsigned rest = unsigned(value.bits & 0x7fff) << 13;
  if (rest >= 0x0f800000) return reinterpret<float>(sign | 0x7f800000 | rest);
  if (rest >= 0x00800000) return reinterpret<float>(sign | (rest + 0x38000000));
  return reinterpret<float>(sign | reinterpret<unsigned>(float(int(rest >> 13)) * 0x1p-24f));
#endif
}

// Rounds to nearest even. A NaN must have been settled.
template <class T>
RONDEL_INLINE T store(Math<T> value) {
  return value;
}

template <>
RONDEL_INLINE BFloat store<BFloat>(float value) {
  const unsigned bits = reinterpret<unsigned>(value);
  const unsigned rounded = value == value ? bits + 0x7fff + ((bits >> 16) & 1) : bits;
  return {static_cast<unsigned short>(rounded >> 16)};
}

template <>
RONDEL_INLINE Half store<Half>(float value) {
#ifdef __CUDA_ARCH__
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));  // a NaN becomes 0x7fff here too
  return narrow;
#else
  const unsigned sign = (reinterpret<unsigned>(value) >> 16) & 0x8000;
  const unsigned rest = reinterpret<unsigned>(value) & 0x7fffffff;
  unsigned half;
  if (rest >= 0x47800000) {
    half = rest > 0x7f800000 ? 0x7fff : 0x7c00;
  } else if (rest >= 0x38800000) {
    half = (rest - 0x38000000 + 0xfff + ((rest >> 13) & 1)) >> 13;
  } else {  // Next to 0.5 a float's last place is 2^-24, so the addition does the rounding.
    half = reinterpret<unsigned>(reinterpret<float>(rest) + 0.5f) - 0x3f000000;
  }
  return {static_cast<unsigned short>(sign | half)};
#endif
}

struct Sum {
  RONDEL_INLINE explicit Sum(const Kernel&) {}
  template <class M>
  RONDEL_INLINE M operator()(M a, M b) const {
    if constexpr (Traits<M>::is_float) {
      return settle(a + b);
    } else {
      return M(Bits<M>(a) + Bits<M>(b));
    }
  }
};

struct Product {
  RONDEL_INLINE explicit Product(const Kernel&) {}
  template <class M>
  RONDEL_INLINE M operator()(M a, M b) const {
    if constexpr (Traits<M>::is_float) {
      return settle(a * b);
    } else {
      return M(Bits<M>(a) * Bits<M>(b));
    }
  }
};

template <KernelOp Op>
struct Bitwise {
  RONDEL_INLINE explicit Bitwise(const Kernel&) {}
  RONDEL_INLINE unsigned char operator()(unsigned char a, unsigned char b) const {
    return Op == KernelOp::And ? a & b : Op == KernelOp::Or ? a | b : a ^ b;
  }
};

template <bool Least>
struct Extreme {
  RONDEL_INLINE explicit Extreme(const Kernel&) {}
  template <class M>
  RONDEL_INLINE M operator()(M a, M b) const {
    const M one = (Least ? a < b : b < a) ? a : b;
    if constexpr (Traits<M>::is_float) {
      // The two orders differ only for zeros of both signs, where the sign bit decides.
      const Bits<M> x = reinterpret<Bits<M>>(one);
      const Bits<M> y = reinterpret<Bits<M>>((Least ? b < a : a < b) ? b : a);
      return ((a == a) & (b == b)) ? reinterpret<M>(Least ? x | y : x & y) : one_nan<M>();
    } else {
      return one;
    }
  }
};

// Adding before dividing keeps the smallest values, and shrinking before adding keeps the largest,
// so both sums are formed. A division by a power of two is `Exact` as a multiplication.
template <class M, bool Exact>
struct Mean {
  RONDEL_INLINE explicit Mean(const Kernel& kernel)
      : first(M(kernel.first_weight)),
        second(M(kernel.second_weight)),
        divisor(Exact ? M(1) / M(kernel.divisor) : M(kernel.divisor)) {}

  RONDEL_INLINE M operator()(M a, M b) const {
    constexpr M shrink = M(0x1p-32), grow = M(0x1p32);
    const M plain = a * first + b * second;
    const bool fits = plain - plain == M(0);
    // Choosing the factors, not the results, keeps small values clear of slow subnormal products.
    const M down = fits ? M(1) : shrink;
    const M sum = a * (first * down) + b * (second * down);
    return settle((Exact ? sum * divisor : sum / divisor) * (fits ? M(1) : grow));
  }

  M first, second, divisor;
};

// An integer from a double: truncated towards zero, and held at the ends of its range.
template <class T>
RONDEL_INLINE T truncate(double value) {
  constexpr bool is_signed = T(-1) < T(0);
  constexpr int digits = 8 * sizeof(T) - is_signed;
  constexpr T most = T(~0ull >> (64 - digits));
  constexpr T least = is_signed ? T(-most - 1) : T(0);
  return value >= double(most) ? most : value <= double(least) ? least : T(value);
}

// Floats scale in float32, or float64 if either side is. Integers scale in float64, in the narrower
// of the two types, and are exact when the factor is 1.
template <class From, class To>
struct Convert {
  RONDEL_INLINE explicit Convert(const Kernel& kernel)
      : factor(kernel.factor), divisor(kernel.divisor) {}

  RONDEL_INLINE Math<To> operator()(Math<From> value) const {
    if constexpr (Traits<From>::is_float) {
      using Wider = decltype(Math<From>() * Math<To>());
      return settle(Math<To>(Wider(value) * Wider(factor)));
    } else if constexpr (sizeof(To) < sizeof(From)) {
      return factor == 1.0 ? To(value / divisor) : truncate<To>(double(value) * factor / divisor);
    } else {
      return factor == 1.0 ? To(value) : To(truncate<From>(double(value) * factor));
    }
  }

  double factor;
  int divisor;
};

}  // namespace rondel
