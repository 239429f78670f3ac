// The arithmetic that twins and kernels share. See docs/orders/deltanet.md.
#pragma once

#include <cmath>

#include "core/portable.hpp"
#include "numerics/gates.hpp"
#include "samebits/deltanet.hpp"

namespace samebits::deltanet {

inline constexpr int kSize = kDeltaHeadSize;
// A sum over a head is made of chains of this many adjacent terms, which are then added as a tree.
inline constexpr int kChainTerms = 8;
inline constexpr int kChains = kSize / kChainTerms;
// The matrix changes once for each quad: this many tokens, from a multiple of it.
inline constexpr int kQuad = kDeltaQuad;
// What a ring holds besides drafts: a quad's earlier tokens, and the taps of the first.
inline constexpr int kNetReach = kQuad - 1 + kConvTaps - 1;
// Keeps a quad's decay, and what is divided by it, well within the range of f32.
inline constexpr float kLeastDecay = 0x1p-24F;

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

SAMEBITS_HD bool ends_quad(int position) { return position % kQuad == kQuad - 1; }

// Turns a sum over a column as the quad found it into the sum after the quad's first `tokens` changes.
// `overlaps` are the sums of the same vector with those tokens' keys.
SAMEBITS_HD float caught_up(float sum, const float* overlaps, const float* changes, int tokens) {
  for (int i = 0; i < tokens; ++i) sum = std::fma(overlaps[i], changes[i], sum);
  return sum;
}

SAMEBITS_HD float norm_factor(float squares, float epsilon) {
  return 1.0F / std::sqrt(std::fma(squares, 1.0F / kSize, epsilon));
}

// The gate is elementary::gated() of this and z.
SAMEBITS_HD float gate_numerator(NormGate gate, float z) {
  return gate == NormGate::silu || is_nan(z) ? z : 1.0F;
}

// Where a row of the matrix lies in a stored column: the chains' first halves, and then their second halves.
// Lanes that hold whole chains then move adjacent 16-byte pieces.
SAMEBITS_HD constexpr int stored_place(int row) {
  return row / 4 % 2 * (kSize / 2) + row / kChainTerms * 4 + row % 4;
}

}  // namespace samebits::deltanet
