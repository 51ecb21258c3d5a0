// The one dispatch from a kernel's types and kernel_op to templates. It runs on the host for the
// CPU and inside the kernel for a GPU, whose compiler has no standard library.
#pragma once

#include "device/arithmetic.hpp"

namespace rondel {

using Size = decltype(sizeof(0));

template <class T>
struct Type {};

template <class A, class B>
constexpr bool kSame = false;
template <class T>
constexpr bool kSame<T, T> = true;

// clang-format off
#define RONDEL_TYPES(X) \
  X(UInt8, unsigned char) X(Int8, signed char) X(UInt16, unsigned short) X(Int16, short) \
  X(UInt32, unsigned) X(Int32, int) X(UInt64, unsigned long long) X(Int64, long long) \
  X(Int128, Int128) X(Float16, Half) X(BFloat16, BFloat) X(Float32, float) X(Float64, double)
#define RONDEL_CASE(name, T) case DType::name: return visit(Type<T>());
// clang-format on

template <class Visit>
RONDEL_INLINE auto with_type(DType type, Visit visit) {
  switch (type) { RONDEL_TYPES(RONDEL_CASE) }
  return visit(Type<unsigned char>());
}

RONDEL_INLINE Size size_of(DType type) {
  return with_type(type, []<class T>(Type<T>) { return sizeof(T); });
}

RONDEL_INLINE bool is_float(DType type) { return type >= DType::Float16; }

// The type that holds the exact sum of any number of ranks' integers.
RONDEL_INLINE DType widened(DType type) { return size_of(type) < 8 ? DType::Int64 : DType::Int128; }
template <class Narrow, class Wide>
constexpr bool kWidens = sizeof(Narrow) < 8 ? kSame<Wide, long long> : kSame<Wide, Int128>;

template <class T, KernelOp Op, class Target>
RONDEL_INLINE void combine_bytes(Target& target) {
  if constexpr (kSame<T, unsigned char>) {
    target.template combine<T, Bitwise<Op>>();
  } else {
    target.refuse();
  }
}

// Calls `target.combine<T, Combination>()` or `target.convert<From, To>()`, as the kernel says, or
// `target.refuse()` if there is no such kernel.
template <class T, class Target>
RONDEL_INLINE void dispatch_from(const Kernel& kernel, Target&& target) {
  switch (kernel.kernel_op) {
    case KernelOp::Sum:
      return target.template combine<T, Sum>();
    case KernelOp::Product:
      return target.template combine<T, Product>();
    case KernelOp::Min:
      return target.template combine<T, Extreme<true>>();
    case KernelOp::Max:
      return target.template combine<T, Extreme<false>>();
    case KernelOp::And:
      return combine_bytes<T, KernelOp::And>(target);
    case KernelOp::Or:
      return combine_bytes<T, KernelOp::Or>(target);
    case KernelOp::Xor:
      return combine_bytes<T, KernelOp::Xor>(target);
    case KernelOp::Mean:
      if constexpr (Traits<T>::is_float) {
        return (kernel.divisor & (kernel.divisor - 1)) == 0
                   ? target.template combine<T, Mean<Math<T>, true>>()
                   : target.template combine<T, Mean<Math<T>, false>>();
      } else {
        return target.refuse();  // integers are averaged through their sum
      }
    case KernelOp::Convert:
      return with_type(kernel.to, [&]<class To>(Type<To>) {
        constexpr bool floats = Traits<T>::is_float && Traits<To>::is_float;
        constexpr bool integers = !Traits<T>::is_float && !Traits<To>::is_float &&
                                  (sizeof(T) < 16 || sizeof(To) < 16) &&
                                  (kSame<T, To> || kWidens<T, To> || kWidens<To, T>);
        if constexpr (floats || integers) {
          target.template convert<T, To>();
        } else {
          target.refuse();
        }
      });
  }
}

template <class Target>
RONDEL_INLINE void dispatch(const Kernel& kernel, Target&& target) {
  with_type(kernel.from, [&]<class T>(Type<T>) { dispatch_from<T>(kernel, target); });
}

}  // namespace rondel
