// How far a GEMM's order can be from float64.
#include <algorithm>
#include <cmath>

#include "families/gemm/gemm_cases.hpp"
#include "harness/accuracy.hpp"
#include "numerics/tensor_core.hpp"
#include "reference/fp8.hpp"
#include "samebits/fp8.hpp"

namespace samebits::contract {
namespace {

struct Sum {
  double exact = 0;
  double bound = 0;
};

// Each step truncates its products and the accumulator at the largest of them, and then the result.
Sum chain_of(const double* a, const double* b, std::int64_t length, const tensor_core::Rules& rules) {
  const double least = std::exp2(rules.least_exponent);
  const double aligning = (rules.products + 1) * std::exp2(-rules.aligned_bits);
  const double narrowing = std::exp2(-rules.result_bits);
  Sum sum;
  for (std::int64_t first = 0; first < length; first += rules.products) {
    double largest = std::abs(sum.exact) + sum.bound;
    for (std::int64_t i = first; i < std::min(length, first + rules.products); ++i) {
      largest = std::max(largest, std::max(std::abs(a[i]), least) * std::max(std::abs(b[i]), least));
      sum.exact += a[i] * b[i];
    }
    sum.bound += aligning * largest;
    sum.bound += narrowing * (std::abs(sum.exact) + sum.bound);
  }
  return sum;
}

// Each block adds the roundings of its scale and of its fma.
double fp8_bound(const double* a, const double* a_scale, const double* b, const double* b_scale,
                 std::int64_t depth) {
  Sum total;
  for (std::int64_t k = 0; k < depth; k += kFp8Block) {
    const Sum block = chain_of(a + k, b + k, std::min(kFp8Block, depth - k), tensor_core::kRules<E4m3>);
    const double scale = a_scale[k / kFp8Block] * b_scale[k / kFp8Block];
    total.exact += scale * block.exact;
    total.bound += std::abs(scale) * (block.bound + kF32Roundoff * (std::abs(block.exact) + block.bound));
    total.bound += kF32Roundoff * (std::abs(total.exact) + total.bound);
  }
  return total.bound;
}

}  // namespace

Expectation gemm_expectation(const Views& views, bool with_16_bits) {
  const auto values = [&](const char* name) {
    return views.find(name) ? values_of(views[name]) : std::vector<double>{};
  };
  const auto bytes = [&](const char* name) {
    return std::span(views[name].as<const std::uint8_t>(), views[name].elements());
  };
  const DType format = views["a"].dtype;
  const std::int64_t columns = views["b"].shape[0];
  const std::int64_t depth = views["b"].shape[1];
  const std::int64_t blocks = fp8_blocks(depth);
  const std::vector<double> a = values("a");
  const std::vector<double> b = values("b");
  const std::vector<double> a_scale = values("a_scale");
  const std::vector<double> b_scale = values("b_scale");
  const bool fp8 = format == DType::e4m3;
  const std::vector<double> left = fp8 ? reference::fp8_values(bytes("a"), a_scale, depth, 1) : a;
  const std::vector<double> right = fp8 ? reference::fp8_values(bytes("b"), b_scale, depth, kFp8Block) : b;

  Expectation result{"out", reference::dense_gemm(left, right, depth, values("bias"))};
  const tensor_core::Rules& rules =
      format == DType::f16 ? tensor_core::kRules<F16> : tensor_core::kRules<Bf16>;
  for (std::int64_t i = 0; i < std::ssize(result.exact); ++i) {
    const std::int64_t m = i / columns;
    const std::int64_t n = i % columns;
    const double bound = fp8 ? fp8_bound(&a[m * depth], &a_scale[m * blocks], &b[n * depth],
                                         &b_scale[n / kFp8Block * blocks], depth)
                             : chain_of(&a[m * depth], &b[n * depth], depth, rules).bound;
    result.bound.push_back(bound +
                           kF32Roundoff * (std::abs(result.exact[i]) + bound));  // For adding the bias.
    if (!with_16_bits) continue;
    double sum = 0;
    for (std::int64_t k = 0; k < depth; ++k)
      sum = add_in_16_bits(sum, left[m * depth + k] * right[n * depth + k]);
    result.in_16_bits.push_back(sum);
  }
  return result;
}

}  // namespace samebits::contract
