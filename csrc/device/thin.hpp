// Products of a large matrix with factors of a few rows, on the host, for PowerSGD.
//
// BLAS libraries repack the matrix first, which takes several times as long as these single passes.
// The order of additions is fixed, so every instruction set gives the same bits.
#pragma once

#include <cstddef>
#include <string_view>

namespace rondel {

enum class ThinProduct {
  Left,      // left = right * matrix'
  Right,     // right = left * matrix
  Expand,    // matrix = left' * right
  Subtract,  // matrix -= left' * right
};

// All three are row-major: rows x columns, rank x rows, and rank x columns.
template <class T>
struct Factored {
  T *matrix, *left, *right;
  std::size_t rows, columns, rank;
};

// For float and double.
template <class T>
void multiply(std::string_view instruction_set, ThinProduct product, const Factored<T>& operands);

}  // namespace rondel
