// The options of a collective call, checked. Programs use few combinations, so each is made once.
#pragma once

#include <cstdint>
#include <string_view>

#include "device/kernel.hpp"

namespace rondel {

enum class Kind : int { Allreduce, Allgather, Broadcast, ReduceScatter, Barrier, Leave };

enum class Reduction : int { Average = 0, Sum = 1, Min = 3, Max = 4, Product = 5 };  // as Horovod

std::string_view name_of(Kind kind);
std::string_view name_of(Reduction reduction);
std::string_view algorithm_name(int algorithm);

struct Recipe {  // plain data, since ranks send it to each other
  static constexpr int kAuto = -1, kVendor = -2;

  struct Options {
    std::string_view dtype = "";  // as NumPy and torch spell it; only reductions need to know it
    std::uint64_t item_bytes = 1;
    Reduction reduction = Reduction::Sum;
    double prescale = 1, postscale = 1;
    std::string_view algorithm = "auto";
    std::string_view wire = "";  // a float type to travel in, if the dtype is a wider one
    int root = 0;
  };
  // Throws std::invalid_argument for a combination that has no meaning.
  static Recipe make(Kind kind, const Options& options);

  bool reduces() const { return kind == Kind::Allreduce || kind == Kind::ReduceScatter; }

  Kind kind;
  Reduction reduction;
  int algorithm;  // one of those two, or its place in allreduces()
  int root;
  double prescale, postscale;
  std::uint64_t item_bytes;
  char dtype[32];

  // How a reduction is carried out: an item is one scalar or, if complex, two.
  DType scalar, wire;
  Verb verb;
  bool divides;  // an average of integers is their exact sum, divided at the end

  std::uint64_t hash;
};

}  // namespace rondel
