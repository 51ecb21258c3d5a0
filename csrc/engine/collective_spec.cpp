#include "engine/collective_spec.hpp"

#include <optional>
#include <stdexcept>
#include <string>

#include "algorithms/algorithms.hpp"
#include "device/dispatch.hpp"
#include "engine/hash.hpp"

namespace rondel {
namespace {

std::optional<DType> scalar_of(std::string_view dtype) {
  static constexpr std::pair<std::string_view, DType> kScalars[] = {
      {"float32", DType::Float32},   {"float64", DType::Float64},   {"float16", DType::Float16},
      {"bfloat16", DType::BFloat16}, {"int8", DType::Int8},         {"uint8", DType::UInt8},
      {"int16", DType::Int16},       {"uint16", DType::UInt16},     {"int32", DType::Int32},
      {"uint32", DType::UInt32},     {"int64", DType::Int64},       {"uint64", DType::UInt64},
      {"bool", DType::UInt8},        {"complex32", DType::Float16}, {"complex64", DType::Float32},
      {"complex128", DType::Float64}};
  for (const auto& [name, scalar] : kScalars) {
    if (name == dtype) return scalar;
  }
  return std::nullopt;
}

int algorithm_of(std::string_view name) {
  std::string known;
  for (int index = CollectiveSpec::kAuto; index < int(allreduces().size()); ++index) {
    if (algorithm_name(index) == name) return index;
    known += std::string(algorithm_name(index)) + ", ";
  }
  if (name == algorithm_name(CollectiveSpec::kVendor)) return CollectiveSpec::kVendor;
  known += algorithm_name(CollectiveSpec::kVendor);
  throw std::invalid_argument("unknown algorithm '" + std::string(name) + "': choose from " +
                              known);
}

void plan_reduction(CollectiveSpec& spec, const CollectiveSpec::Options& options) {
  const auto refuse = [&](const std::string& reason) {
    throw std::invalid_argument(std::string(name_of(spec.kind)) + " cannot take the " +
                                std::string(name_of(spec.reduction)) + " of " +
                                std::string(options.dtype) + ": " + reason);
  };
  const std::optional<DType> scalar = scalar_of(options.dtype);
  if (!scalar) refuse("convert it to a float, integer, complex or bool type");
  spec.scalar = spec.wire = *scalar;

  const Reduction reduction = spec.reduction;
  const bool average = reduction == Reduction::Average;
  spec.kernel_op = reduction == Reduction::Min       ? KernelOp::Min
                   : reduction == Reduction::Max     ? KernelOp::Max
                   : reduction == Reduction::Product ? KernelOp::Product
                   : average && is_float(*scalar)    ? KernelOp::Mean
                                                     : KernelOp::Sum;
  if (reduction >= Reduction::And) {
    if (is_float(*scalar)) refuse("only integers and truth values have bitwise reductions");
    if (spec.prescale != 1 || spec.postscale != 1) refuse("bits cannot be scaled");
    spec.scalar = spec.wire = DType::UInt8;
    spec.kernel_op = KernelOp(int(KernelOp::And) + int(reduction) - int(Reduction::And));
  } else if (reduction == Reduction::Adasum) {
    if (!is_float(*scalar)) refuse("convert it to a float type");
  } else if (options.dtype == "bool") {
    if (average) refuse("pass op=Max for 'any' or op=Min for 'all', or convert it to float");
    if (spec.prescale != 1 || spec.postscale != 1) refuse("a truth value cannot be scaled");
    if (spec.kernel_op == KernelOp::Sum) spec.kernel_op = KernelOp::Max;
  } else if (options.dtype.starts_with("complex") && !average && reduction != Reduction::Sum) {
    refuse("complex numbers have only Sum and Average");
  } else if (average && !is_float(*scalar)) {
    spec.wire = widened(*scalar);
    spec.divides = true;
  }

  if (!options.wire.empty() && is_float(*scalar)) {
    const DType wire = scalar_of(options.wire).value();
    if (size_of(wire) < size_of(*scalar)) spec.wire = wire;
  }
}

std::uint64_t hash_of(const CollectiveSpec& spec, std::string_view dtype) {
  return Hash(spec.kind, spec.reduction, spec.algorithm, spec.root, spec.prescale, spec.postscale,
              spec.item_bytes, dtype, spec.wire, spec.despite_join, spec.gives_zeros,
              spec.equal_rows)
      .value();
}

}  // namespace

std::string_view name_of(Kind kind) {
  static constexpr std::string_view kNames[] = {
      "allreduce", "allgather", "broadcast",     "reducescatter", "alltoall", "reduce",
      "gather",    "scatter",   "send and recv", "barrier",       "join",     "shutdown"};
  return kNames[int(kind)];
}

std::string_view name_of(Reduction reduction) {
  static constexpr std::string_view kNames[] = {
      "Average", "Sum", "Adasum", "Min", "Max", "Product", "BitwiseAnd", "BitwiseOr", "BitwiseXor"};
  return kNames[int(reduction)];
}

std::string_view algorithm_name(int algorithm) {
  if (algorithm >= 0) return allreduces()[algorithm]->name;
  return algorithm == CollectiveSpec::kAuto ? "auto" : "vendor";
}

CollectiveSpec CollectiveSpec::make(Kind kind, const Options& options) {
  CollectiveSpec spec{};
  spec.kind = kind;
  spec.reduction = options.reduction;
  spec.algorithm = algorithm_of(options.algorithm);
  spec.root = options.root;
  spec.prescale = options.prescale;
  spec.postscale = options.postscale;
  spec.item_bytes = options.item_bytes;
  spec.despite_join = options.despite_join || kind == Kind::Allreduce || kind == Kind::Barrier;
  spec.gives_zeros = options.gives_zeros;
  spec.equal_rows = options.equal_rows;
  spec.in_order = options.in_order;
  options.dtype.copy(spec.dtype, sizeof(spec.dtype) - 1);
  if (spec.reduces()) plan_reduction(spec, options);
  spec.hash = hash_of(spec, options.dtype);
  return spec;
}

CollectiveSpec CollectiveSpec::scaled(double pre, double post) const {
  CollectiveSpec spec = *this;
  spec.prescale = pre;
  spec.postscale = post;
  spec.hash = hash_of(spec, dtype);
  return spec;
}

}  // namespace rondel
