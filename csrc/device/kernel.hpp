// What a device is asked to compute. Plain data with no includes, so that any compiler can read it.
#pragma once

namespace rondel {

enum class DType : int {
  UInt8,
  Int8,
  UInt16,
  Int16,
  UInt32,
  Int32,
  UInt64,
  Int64,
  Int128,  // only on the wire: exact sums of 64-bit integers, for their average
  Float16,
  BFloat16,
  Float32,
  Float64,
};

enum class KernelOp : int {
  Convert,  // out = first * factor / divisor, from one type to another
  Sum,
  Mean,  // out = (first * first_weight + second * second_weight) / divisor
  Min,
  Max,
  Product,
  // These take only bytes, whatever the integers are.
  And,
  Or,
  Xor,
};

struct Kernel {
  KernelOp kernel_op = KernelOp::Convert;
  DType from = DType::UInt8;
  DType to = DType::UInt8;
  int first_weight = 1;
  int second_weight = 1;
  int divisor = 1;
  double factor = 1.0;
};

inline bool only_copies(const Kernel& kernel) {
  return kernel.kernel_op == KernelOp::Convert && kernel.from == kernel.to && kernel.factor == 1.0;
}

// One stretch of work. Its three parts are the same memory, or do not overlap.
struct Segment {
  void* out;
  const void* first;
  const void* second;  // unused by Convert
  unsigned long long count;
};

}  // namespace rondel
