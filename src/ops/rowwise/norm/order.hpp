// RMSNorm's arithmetic and operands, for the twin and the kernels alike. See docs/orders/norm.md.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/formats.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/norm.hpp"

namespace samebits {

// Squares are summed by an fma chain over this many adjacent columns, and the chains by a binary tree.
inline constexpr int kNormChain = 8;

// A kernel holds a row in one block's registers.
inline constexpr int kMaxNormWidth = 16384;

// For twins. Inline, so that their vectorised clones take it in.
inline float sum_of_squares(const void* x, DType dtype, int width) {
  std::array<float, kMaxNormWidth / kNormChain> sums;
  int count = 0;
  for (int first = 0; first < width; first += kNormChain) {
    float sum = 0;
    for (int i = first; i < std::min(first + kNormChain, width); ++i) {
      const float value = load_float(x, dtype, i);
      sum = std::fma(value, value, sum);
    }
    sums[count++] = sum;
  }
  for (int step = 1; step < count; step *= 2) {
    for (int i = 0; i + step < count; i += 2 * step) sums[i] += sums[i + step];
  }
  return count > 0 ? sums[0] : 0;
}

SAMEBITS_HD float inverse_rms(float sum_of_squares, int width, float epsilon) {
  return 1.0F / sqrtf(sum_of_squares / static_cast<float>(width) + epsilon);
}

SAMEBITS_HD float normalized(float x, float inverse, float weight) { return x * inverse * weight; }

struct NormOperands {
  HeadRows x;
  HeadRows delta;  // Null data: none.
  HeadRows weight;
  HeadRows out;
  std::uint32_t rows;  // Tokens times heads.
  std::uint32_t heads;
  int width;
  float epsilon;
};

// Needs a checked op.
NormOperands operands_of(const RmsNorm& op);

}  // namespace samebits
