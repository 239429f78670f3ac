// Hopper's tensor-core arithmetic on a CPU, for T = F16, Bf16 or E4m3. step() is the definition; chains() is
// the fast form, with the same bits for every input. docs/orders/numerics.md has the rules in words.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>

#include "numerics/formats.hpp"

namespace samebits::tensor_core {

struct Rules {
  int products;        // In one step.
  int least_exponent;  // Of an input.
  int aligned_bits;    // Fraction bits that a term keeps, at the largest exponent of the step.
  int result_bits;     // Fraction bits that the sum keeps.
};

template <class T>
inline constexpr Rules kRules{};
template <>
inline constexpr Rules kRules<F16>{
    .products = 16, .least_exponent = -14, .aligned_bits = 25, .result_bits = 23};
template <>
inline constexpr Rules kRules<Bf16>{
    .products = 16, .least_exponent = -126, .aligned_bits = 25, .result_bits = 23};
template <>
inline constexpr Rules kRules<E4m3>{
    .products = 32, .least_exponent = -6, .aligned_bits = 13, .result_bits = 13};

namespace detail {

// max(floor(log2 |x|), least).
inline int exponent_of(double x, int least) {
  return std::max(static_cast<int>(std::bit_cast<std::uint64_t>(x) >> 52 & 0x7FF) - 1023, least);
}

inline double two_to(int exponent) { return std::bit_cast<double>(std::int64_t{exponent + 1023} << 52); }

// Toward zero, to a multiple of 2^unit. Zero is +0.
inline double truncate(double x, int unit) {
  return static_cast<double>(static_cast<std::int64_t>(x * two_to(-unit))) * two_to(unit);
}

}  // namespace detail

// One output of one instruction: c + the sum of a[i] * b[i]. Products past `count` are zero.
// A double holds each product, and the sum of the truncated terms, exactly.
template <class T>
float step(float c, const T* a, const T* b, int count = kRules<T>.products) {
  using detail::exponent_of;
  using detail::truncate;
  constexpr Rules kRule = kRules<T>;
  constexpr int kLeastF32Exponent = -126;
  constexpr int kExponentFloor = -133;
  const auto product = [&](int i) { return double{widen(a[i])} * double{widen(b[i])}; };

  // Infinities and NaNs behave as in IEEE arithmetic.
  double ieee_sum = c;
  for (int i = 0; i < count; ++i) ieee_sum += product(i);
  if (!std::isfinite(ieee_sum)) return narrow<float>(static_cast<float>(ieee_sum));

  // A product is not renormalised, and a zero term has no exponent.
  int largest = c == 0 ? kExponentFloor : exponent_of(c, kLeastF32Exponent);
  for (int i = 0; i < count; ++i) {
    if (product(i) == 0) continue;
    largest = std::max(largest, exponent_of(widen(a[i]), kRule.least_exponent) +
                                    exponent_of(widen(b[i]), kRule.least_exponent));
  }

  double sum = truncate(c, largest - kRule.aligned_bits);
  for (int i = 0; i < count; ++i) sum += truncate(product(i), largest - kRule.aligned_bits);
  return static_cast<float>(truncate(sum, exponent_of(sum, kLeastF32Exponent) - kRule.result_bits));
}

// Steps over k values in ascending order, each starting from the last one's result. The last is padded with
// zeros.
template <class T>
float chain(float c, const T* a, const T* b, std::int64_t k) {
  constexpr std::int64_t kProducts = kRules<T>.products;
  for (std::int64_t i = 0; i < k; i += kProducts) {
    c = step(c, a + i, b + i, static_cast<int>(std::min(kProducts, k - i)));
  }
  return c;
}

// Rows that are contiguous along k. The stride counts elements.
template <class T>
struct Rows {
  const T* data;
  std::int64_t count;
  std::int64_t stride;

  [[nodiscard]] const T* row(std::int64_t index) const { return data + index * stride; }
};

enum class InstructionSet : std::uint8_t { portable, avx2, avx512 };

std::string_view to_string(InstructionSet set);
// Those that this processor has, the fastest last.
std::span<const InstructionSet> instruction_sets();

// chains() decodes this many rows of `b` at a time, and runs every row of `a` against them.
inline constexpr std::int64_t kPanelRows = 32;

// For each row i of `a` and j of `b`, with c = sums[i * sums_stride + j]: c = chain(c, a.row(i), b.row(j),
// k). Vector lanes run over the rows of `b`, so pass the operand with more rows there. It reads only k values
// of a row, allocates nothing and stays on the calling thread, which must have IEEE defaults (see
// parallel_for).
template <class T>
void chains(Rows<T> a, Rows<T> b, std::int64_t k, float* sums, std::int64_t sums_stride,
            InstructionSet set = instruction_sets().back());

}  // namespace samebits::tensor_core
