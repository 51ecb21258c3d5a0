#include "device/thin.hpp"

#include <algorithm>
#include <string>

#include "device/error.hpp"
#include "device/instructions.hpp"

namespace rondel {
namespace {

constexpr std::size_t kAtOnce = 4;  // rows of the factors in one pass over a row of the matrix

template <std::size_t Rank, class T>
void dot(const T* __restrict row, const T* __restrict right, std::size_t columns, T* left,
         std::size_t rows) {
  constexpr std::size_t kLanes = 64 / sizeof(T);
  const std::size_t whole = columns / kLanes * kLanes;
  T sums[Rank][kLanes] = {};
  for (std::size_t start = 0; start < whole; start += kLanes) {
    for (std::size_t k = 0; k < Rank; ++k) {
#pragma GCC unroll 1  // so that it is this loop that becomes one of vectors
      for (std::size_t i = 0; i < kLanes; ++i) {
        sums[k][i] += row[start + i] * right[k * columns + start + i];
      }
    }
  }
  for (std::size_t k = 0; k < Rank; ++k) {
    T total = 0;
    for (const T sum : sums[k]) total += sum;
    for (std::size_t i = whole; i < columns; ++i) total += row[i] * right[k * columns + i];
    left[k * rows] = total;
  }
}

template <class T>
void add_times(T* __restrict out, const T* __restrict row, T weight, std::size_t columns) {
  for (std::size_t i = 0; i < columns; ++i) out[i] += weight * row[i];
}

template <std::size_t Rank, bool Adds, class T>
void combine(T* __restrict row, const T* __restrict right, std::size_t columns, const T* left,
             std::size_t rows, T sign) {
  T weights[Rank];
  for (std::size_t k = 0; k < Rank; ++k) weights[k] = sign * left[k * rows];
  for (std::size_t i = 0; i < columns; ++i) {
    T sum = weights[0] * right[i];
    for (std::size_t k = 1; k < Rank; ++k) sum += weights[k] * right[k * columns + i];
    row[i] = Adds ? row[i] + sum : sum;
  }
}

// One row of the matrix, with `Rank` rows of the factors from `first` on.
template <std::size_t Rank, class T>
void pass(ThinProduct product, const Factored<T>& all, std::size_t number, std::size_t first) {
  const std::size_t rows = all.rows, columns = all.columns;
  T* row = all.matrix + number * columns;
  T* left = all.left + first * rows + number;
  T* right = all.right + first * columns;
  if (product == ThinProduct::Left) {
    dot<Rank>(row, right, columns, left, rows);
  } else if (product == ThinProduct::Right) {
    for (std::size_t k = 0; k < Rank; ++k) {
      add_times(right + k * columns, row, left[k * rows], columns);
    }
  } else if (product == ThinProduct::Expand && first == 0) {
    combine<Rank, false>(row, right, columns, left, rows, T(1));
  } else {
    combine<Rank, true>(row, right, columns, left, rows,
                        T(product == ThinProduct::Expand ? 1 : -1));
  }
}

}  // namespace

template <class T>
void multiply(std::string_view instruction_set, ThinProduct product, const Factored<T>& all) {
  bool is_done = false;
  for_each_instruction_set([&]<class Isa>(Isa) {
    if (instruction_set != Isa::name || !Isa::available()) return;
    if (product == ThinProduct::Right) std::fill_n(all.right, all.rank * all.columns, T(0));
    Isa::compiled([&] {
      for (std::size_t row = 0; row < all.rows; ++row) {
        std::size_t k = 0;
        for (; k + kAtOnce <= all.rank; k += kAtOnce) pass<kAtOnce>(product, all, row, k);
        for (; k < all.rank; ++k) pass<1>(product, all, row, k);
      }
    });
    is_done = true;
  });
  if (!is_done) throw Error("this processor lacks " + std::string(instruction_set));
}

template void multiply(std::string_view, ThinProduct, const Factored<float>&);
template void multiply(std::string_view, ThinProduct, const Factored<double>&);

}  // namespace rondel
