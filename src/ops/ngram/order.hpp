// The n-gram hash and the gate's arithmetic, for the twins, the kernels and the host's table alike. See
// docs/orders/ngram.md.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.hpp"
#include "numerics/elementary.hpp"
#include "ops/rowwise/norm/order.hpp"
#include "ops/rowwise/rows.hpp"
#include "samebits/ngram.hpp"

namespace samebits {

// A checked scheme, small enough to pass to a kernel.
class NgramHasher {
 public:
  explicit NgramHasher(const NgramScheme& scheme);

  // -1 for padding.
  [[nodiscard]] SAMEBITS_HD std::int32_t row_of(const std::int32_t* context, int head) const {
    if (context[0] < 0) return -1;
    std::uint64_t mixed = static_cast<std::uint64_t>(context[0]) * multipliers_[0];
    bool has_ended = false;
    for (int i = 1; i < 2 + head / heads_per_length_; ++i) {
      has_ended = has_ended || context[i] < 0 || context[i] == eos_token_;
      mixed ^= static_cast<std::uint64_t>(has_ended ? eos_token_ : context[i]) * multipliers_[i];
    }
    const std::int64_t remainder = static_cast<std::int64_t>(mixed) % sizes_[head];
    return offsets_[head] + static_cast<std::int32_t>(remainder < 0 ? remainder + sizes_[head] : remainder);
  }

 private:
  std::uint64_t multipliers_[NgramScheme::kMaxTokens]{};
  std::int32_t offsets_[NgramScheme::kMaxHeads]{};
  std::int32_t sizes_[NgramScheme::kMaxHeads]{};
  int heads_per_length_;
  std::int32_t eos_token_;
};

}  // namespace samebits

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
