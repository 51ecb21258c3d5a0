// The options of a collective call, checked. Programs use few combinations, so each is made once.
#pragma once

#include <cstdint>
#include <string_view>

#include "device/kernel.hpp"

namespace rondel {

enum class Kind : int {
  Allreduce,
  Allgather,
  Broadcast,
  ReduceScatter,
  Alltoall,
  Reduce,
  Gather,
  Scatter,
  Transfer,  // a send and its receive: a broadcast between two ranks
  // These carry no data.
  Barrier,
  Join,
  Leave,
};

// The first six are numbered as in Horovod.
enum class Reduction : int { Average, Sum, Adasum, Min, Max, Product, And, Or, Xor };

std::string_view name_of(Kind kind);
std::string_view name_of(Reduction reduction);
std::string_view algorithm_name(int algorithm);

struct CollectiveSpec {  // plain data, since ranks send it to each other
  static constexpr int kAuto = -1, kVendor = -2;

  struct Options {
    std::string_view dtype = "";  // as NumPy and torch spell it; only reductions need to know it
    std::uint64_t item_bytes = 1;
    Reduction reduction = Reduction::Sum;
    double prescale = 1, postscale = 1;
    std::string_view algorithm = "auto";
    std::string_view wire = "";  // a float type to travel in, if the dtype is a wider one
    int root = 0;
    bool despite_join = false;
    bool gives_zeros = false;
    bool equal_rows = false;
    bool in_order = false;
  };
  // Throws std::invalid_argument for a combination that has no meaning.
  static CollectiveSpec make(Kind kind, const Options& options);

  // Returns the spec of a reduction that may be scaled, with other finite factors.
  CollectiveSpec scaled(double prescale, double postscale) const;

  bool reduces() const {
    return kind == Kind::Allreduce || kind == Kind::ReduceScatter || kind == Kind::Reduce;
  }
  bool gathers() const { return kind == Kind::Allgather || kind == Kind::Gather; }
  bool carries_data() const { return kind < Kind::Barrier; }
  bool spreads() const { return kind == Kind::Broadcast || kind == Kind::Transfer; }
  // Whether nothing that was started earlier may be left pending behind it.
  bool comes_last() const { return kind == Kind::Join || kind == Kind::Leave; }

  Kind kind;
  Reduction reduction;
  int algorithm;  // one of those two, or its place in allreduces()
  int root;
  double prescale, postscale;
  std::uint64_t item_bytes;
  char dtype[32];
  bool despite_join;  // it runs while ranks have joined, which give nothing
  bool gives_zeros;   // for a join: the rank still counts, with zeros, as it does in Horovod
  bool equal_rows;    // for gathering: ranks that give different numbers of rows disagree
  bool in_order;      // for a barrier: it takes its turn among the unnamed calls

  // How a reduction is carried out: an item is one scalar or, if complex, two.
  DType scalar, wire;
  KernelOp kernel_op;
  bool divides;  // an average of integers is their exact sum, divided at the end

  std::uint64_t hash;
};

}  // namespace rondel
