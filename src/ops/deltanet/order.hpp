// The arithmetic that twins and kernels share. See docs/orders/deltanet.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/gates.hpp"
#include "samebits/deltanet.hpp"

namespace samebits::deltanet {

inline constexpr int kSize = kDeltaHeadSize;
// A sum over a head is made of chains of this many adjacent terms, which are then added as a tree.
inline constexpr int kChainTerms = 8;
inline constexpr int kChains = kSize / kChainTerms;
// The matrix changes once for each chunk: this many tokens, from a multiple of it. Before that numerics
// version, it changed once for each quad.
inline constexpr int kChunk = kDeltaChunk;
inline constexpr int kChunksSince = 2;
inline constexpr int kQuad = kDeltaQuad;
// What a ring holds besides drafts: the earlier tokens of a chunk or a quad, and the taps of the first.
constexpr int net_reach(int unit) { return unit - 1 + kConvTaps - 1; }
// Keeps a quad's decay, and what is divided by it, well within the range of f32.
inline constexpr float kLeastDecay = 0x1p-24F;

// What sets the orders in chunks apart. One f16 holds an operand far better than bf16 holds the inputs and
// the results. If any of those is finer, an operand takes two.
enum class Form : std::uint8_t { plain, split, by_channel };
// A second term is held this much larger, or in f16 it would mostly be subnormal.
inline constexpr float kSecondTermGain = 0x1p11F;

// What narrowing `value` to `first` took, as a second term holds it.
SAMEBITS_HD float second_term(float value, float first) { return (value - first) * kSecondTermGain; }
// Of an operand's terms, or of the sums that they give.
SAMEBITS_HD float joined(float first, float second) { return std::fma(second, 1 / kSecondTermGain, first); }

inline constexpr float kKeyLength = 1.0F;
inline constexpr float kQueryLength = 0x1.6a09e6p-4F;  // 1 / sqrt(128)

SAMEBITS_HD float tap_sum(const float* weights, float x0, float x1, float x2, float x3) {
  return std::fma(weights[3], x3, std::fma(weights[2], x2, std::fma(weights[1], x1, weights[0] * x0)));
}

// What gives a head this length.
SAMEBITS_HD float length_factor(float squares, float length) { return length / std::sqrt(squares + 1e-6F); }

SAMEBITS_HD float decay(float a, float a_log, float dt_bias) {
  const float alpha = elementary::exp(-elementary::exp(a_log) * elementary::softplus(a + dt_bias));
  return alpha < kLeastDecay ? kLeastDecay : alpha;
}

// `rate` is exp(a_log).
SAMEBITS_HD float channel_decay(float a, float rate, float dt_bias, float least_log_decay) {
  return elementary::exp(least_log_decay * elementary::sigmoid(rate * (a + dt_bias)));
}

// Row `token` of column `own` of the matrix that turns a chunk's errors into its changes. `overlaps` are that
// token's, and `column` holds the rows above.
SAMEBITS_HD float substituted(int token, int own, const float* overlaps, float beta, const float* column) {
  float sum = token == own ? 1.0F : 0.0F;
  for (int i = 0; i < token; ++i) sum = std::fma(-overlaps[i], column[i], sum);
  return token < own ? 0.0F : beta * sum;
}

SAMEBITS_HD float norm_factor(float squares, float epsilon) {
  return 1.0F / std::sqrt(std::fma(squares, 1.0F / kSize, epsilon));
}

// The gate is elementary::gated() of this and z.
SAMEBITS_HD float gate_numerator(NormGate gate, float z) {
  return gate == NormGate::silu || is_nan(z) ? z : 1.0F;
}

// Where a row of the matrix lies in a stored column, so that a lane's four of each 16 are adjacent.
SAMEBITS_HD constexpr int stored_place(int row) {
  return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
}

}  // namespace samebits::deltanet
