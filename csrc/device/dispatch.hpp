// The one dispatch from a kernel's types and verb to templates.
#pragma once

#include <bit>
#include <cstddef>
#include <type_traits>

#include "device/arithmetic.hpp"
#include "device/error.hpp"

namespace rondel {

template <class Visit>
auto with_type(DType type, Visit visit) {
  using std::type_identity;
  // clang-format off
  switch (type) {
    case DType::UInt8:    return visit(type_identity<unsigned char>());
    case DType::Int8:     return visit(type_identity<signed char>());
    case DType::UInt16:   return visit(type_identity<unsigned short>());
    case DType::Int16:    return visit(type_identity<short>());
    case DType::UInt32:   return visit(type_identity<unsigned>());
    case DType::Int32:    return visit(type_identity<int>());
    case DType::UInt64:   return visit(type_identity<unsigned long long>());
    case DType::Int64:    return visit(type_identity<long long>());
    case DType::Int128:   return visit(type_identity<Int128>());
    case DType::Float16:  return visit(type_identity<Half>());
    case DType::BFloat16: return visit(type_identity<BFloat>());
    case DType::Float32:  return visit(type_identity<float>());
    case DType::Float64:  return visit(type_identity<double>());
  }
  // clang-format on
  throw Error("unknown dtype");
}

inline std::size_t size_of(DType type) {
  return with_type(type, []<class T>(std::type_identity<T>) { return sizeof(T); });
}

inline bool is_float(DType type) { return type >= DType::Float16; }

// The type that holds the exact sum of any number of ranks' integers.
inline DType widened(DType type) { return size_of(type) < 8 ? DType::Int64 : DType::Int128; }
template <class T>
using Widened = std::conditional_t<(sizeof(T) < 8), long long, Int128>;

// Calls `target.combine<T, Combination>()` or `target.convert<From, To>()`, as the kernel says.
template <class Target>
void dispatch(const Kernel& kernel, Target&& target) {
  with_type(kernel.from, [&]<class T>(std::type_identity<T>) {
    switch (kernel.verb) {
      case Verb::Sum:
        return target.template combine<T, Sum>();
      case Verb::Product:
        return target.template combine<T, Product>();
      case Verb::Min:
        return target.template combine<T, Extreme<true>>();
      case Verb::Max:
        return target.template combine<T, Extreme<false>>();
      case Verb::Mean:
        if constexpr (Traits<T>::is_float) {
          return std::has_single_bit(unsigned(kernel.divisor))
                     ? target.template combine<T, Mean<Math<T>, true>>()
                     : target.template combine<T, Mean<Math<T>, false>>();
        }
        throw Error("integers are averaged through their sum");
      case Verb::Convert:
        return with_type(kernel.to, [&]<class To>(std::type_identity<To>) {
          constexpr bool floats = Traits<T>::is_float && Traits<To>::is_float;
          constexpr bool integers = !Traits<T>::is_float && !Traits<To>::is_float &&
                                    (sizeof(T) < 16 || sizeof(To) < 16) &&
                                    (std::is_same_v<T, To> || std::is_same_v<Widened<T>, To> ||
                                     std::is_same_v<T, Widened<To>>);
          if constexpr (floats || integers) {
            target.template convert<T, To>();
          } else {
            throw Error("no kernel converts between these dtypes");
          }
        });
    }
  });
}

}  // namespace rondel
