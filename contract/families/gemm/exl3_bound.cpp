// How far the EXL3 linear layer's order can be from float64. docs/contract.md has the derivation.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "families/gemm/exl3_cases.hpp"
#include "harness/accuracy.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/gemm/exl3/order.hpp"
#include "reference/exl3.hpp"

namespace samebits::contract {
namespace {

using Values = std::vector<double>;

constexpr std::size_t kBlock = exl3::kHadamardSize;
constexpr const tensor_core::Rules& kRules = tensor_core::kRules<F16>;
// Seven stages, the constant and the product with it.
constexpr double kTransformError = 9 * kF32Roundoff;

// What roundings can come to together, if their relative errors add up to `sum`.
double compounded(double sum) { return sum / (1 - sum); }

// The reference's transform would take too long on all of Q.
Values transformed(Values values) {
  for (std::size_t stride = 1; stride < kBlock; stride *= 2) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      if ((i & stride) != 0) continue;
      const double other = values[i + stride];
      values[i + stride] = values[i] - other;
      values[i] += other;
    }
  }
  for (double& value : values) value /= std::sqrt(kBlock);
  return values;
}

// The transform of magnitudes, with every sign positive.
Values spread(Values values) {
  for (auto block = values.begin(); block != values.end(); block += kBlock) {
    const double sum =
        std::accumulate(block, block + kBlock, 0.0, [](double a, double b) { return a + std::abs(b); });
    std::fill_n(block, kBlock, sum / std::sqrt(kBlock));
  }
  return values;
}

struct Layer {
  Values q;
  Values q_transformed;
  std::size_t columns;
  double unit;  // What 1 in xh stands for.
};

// Before svh, for the row whose x * suh is `scaled`.
Values row_bound(const Layer& layer, const Values& scaled) {
  const double least = std::exp2(kRules.least_exponent);
  const int steps = exl3::segment_k_blocks(static_cast<int>(scaled.size() / exl3::kKBlockSize)) * 4;
  const double step_error =
      (kRules.products + 1) * std::exp2(-kRules.aligned_bits) + std::exp2(-kRules.result_bits);
  const double sum_error =
      compounded(steps * step_error + (exl3::kMaxSegments - 1) * kF32Roundoff + kTransformError);
  const Values xh = transformed(scaled);
  const Values reach = spread(scaled);
  Values bound(layer.columns);
  Values magnitudes(layer.columns);
  for (std::size_t k = 0; k < xh.size(); ++k) {
    double error = compounded(kF32Roundoff + kTransformError) * reach[k];
    error += std::max(0x1p-11 * (std::abs(xh[k]) + error), 0x1p-25 * layer.unit);
    const double magnitude = std::max(std::abs(xh[k]) + error, least * layer.unit);
    for (std::size_t n = 0; n < layer.columns; ++n) {
      bound[n] += error * std::abs(layer.q_transformed[k * layer.columns + n]);
      magnitudes[n] += magnitude * std::max(std::abs(layer.q[k * layer.columns + n]), least);
    }
  }
  magnitudes = spread(magnitudes);
  for (std::size_t n = 0; n < layer.columns; ++n) bound[n] += sum_error * magnitudes[n];
  return bound;
}

// Before svh, with the sums over K kept in f16.
Values row_in_16_bits(const Layer& layer, const Values& scaled) {
  const Values xh = transformed(scaled);
  Values sums(layer.columns);
  for (std::size_t i = 0; i < layer.q.size(); ++i) {
    double& sum = sums[i % layer.columns];
    sum = add_in_16_bits(sum, xh[i / layer.columns] / layer.unit * layer.q[i]);
  }
  for (double& sum : sums) sum *= layer.unit;
  return transformed(sums);
}

}  // namespace

Expectation exl3_expectation(const Exl3Linear& op, bool with_16_bits) {
  const Values x = values_of(op.x);
  const Values suh = values_of(op.suh);
  const Values svh = values_of(op.svh);
  const Values bias = op.bias ? values_of(*op.bias) : Values(svh.size());
  const std::size_t inputs = op.x.shape[1];
  const std::size_t outputs = op.out.shape[1];
  const Values q = reference::exl3_decode(op.trellis, op.codebook);
  const Layer layer{q, transformed(q), svh.size(), std::exp2(-op.input_exponent)};

  Expectation result{"out", reference::exl3_linear(x, inputs, outputs, q, suh, svh, bias)};
  for (std::size_t m = 0; m < x.size() / inputs; ++m) {
    Values scaled(suh.size());
    for (std::size_t k = 0; k < inputs; ++k) scaled[k] = x[m * inputs + k] * suh[k];
    const Values bounds = row_bound(layer, scaled);
    const Values short_sums = with_16_bits ? row_in_16_bits(layer, scaled) : Values();
    for (std::size_t n = 0; n < outputs; ++n) {
      const double bound = bounds[n] * std::abs(svh[n]);
      result.bound.push_back(bound + kF32Roundoff * (std::abs(result.exact[m * outputs + n]) + bound));
      if (with_16_bits) result.in_16_bits.push_back(short_sums[n] * svh[n] + bias[n]);
    }
  }
  return result;
}

}  // namespace samebits::contract
