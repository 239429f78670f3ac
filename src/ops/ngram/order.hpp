// The n-gram gate's arithmetic and operands, for the twin and the kernel alike. See docs/orders/ngram.md.
#pragma once

#include <cmath>

#include "numerics/elementary.hpp"
#include "ops/norm/order.hpp"
#include "ops/rows/rows.hpp"
#include "samebits/ngram.hpp"

namespace samebits::ngram {

// A kernel holds a row in one block's registers.
inline constexpr int kMaxGateWidth = 8192;

// The norms' factors are taken out of the later sums, so that a row needs one round of sums, not three.
struct GateSums {
  float key_squares;
  float stream_squares;
  float value_squares;
  float products;
};

SAMEBITS_HD float add_product(float sum, float key, float key_weight, float stream, float query_weight) {
  return std::fma(key * key_weight, stream * query_weight, sum);
}

struct GateFactors {
  float gate;
  float inverse_rms;  // Of gate * value.
};

SAMEBITS_HD GateFactors gate_factors(const GateSums& sums, int width, float epsilon) {
  constexpr float kLeastAgreement = 1e-6F;
  const float agreement = sums.products * inverse_rms(sums.key_squares, width, epsilon) *
                          inverse_rms(sums.stream_squares, width, epsilon) / sqrtf(static_cast<float>(width));
  const float magnitude = std::fabs(agreement);
  // Comparisons keep a NaN, which fmax would drop.
  const float root = sqrtf(magnitude < kLeastAgreement ? kLeastAgreement : magnitude);
  const float gate = elementary::sigmoid(agreement == 0 ? 0.0F : std::copysign(root, agreement));
  return {gate, inverse_rms(gate * gate * sums.value_squares, width, epsilon)};
}

// A stream is a head. The value is the same for each, and the weights for each token.
struct GateOperands {
  HeadRows key;
  HeadRows value;
  HeadRows streams;
  HeadRows key_norm;
  HeadRows query_norm;
  HeadRows conv_norm;
  HeadRows out;
  int stream_count;
  int width;
  float epsilon;
};

// Needs a checked op.
GateOperands operands_of(const NgramGate& op);

}  // namespace samebits::ngram
