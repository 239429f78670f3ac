// Checked calls of the token indexer, and the arithmetic that its twins and kernels share. See
// docs/orders/token-indexer.md.
#pragma once

#include <cmath>
#include <span>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/attention/order.hpp"
#include "ops/attention/row_places.hpp"
#include "samebits/token_indexer.hpp"

namespace samebits {

// TokenKeyWrite's LayerNorm alone, for keys that are pooled before they are stored.
struct KeyNorm {
  static constexpr std::string_view kName = "key_norm";

  TensorView k;  // [rows, 128] bf16 or f16, updated in place
  TensorView weight;
  TensorView bias;
  float epsilon = 1e-6F;
};

}  // namespace samebits

namespace samebits::token_indexer {

// LayerNorm's last step, for a value that has lost the mean.
SAMEBITS_HD float layer_normed(float centred, float inverse, float weight, float bias) {
  return fmaf(centred * inverse, weight, bias);
}

// A score is summed in four chains, as the lanes of a tensor core hold the heads.
inline constexpr int kChains = 4;
SAMEBITS_HD constexpr int chain_of(int head) { return head / 2 % kChains; }
SAMEBITS_HD float add_head(float sum, float dot, float weight) {
  return fmaf(attention::max_or_nan(dot, 0.0F), weight, sum);
}

struct NormCall {
  template <class Op>
  explicit NormCall(const Op& op)
      : k(as_matrix(op.k)), weight(as_matrix(op.weight)), bias(as_matrix(op.bias)), epsilon(op.epsilon) {}

  Matrix k;
  Matrix weight;
  Matrix bias;
  float epsilon;
};

struct WriteCall {
  explicit WriteCall(const TokenKeyWrite& op)
      : q(op.q),
        norm(op),
        rotation{as_matrix(op.table), op.positions.as<int>(), op.k.dtype, op.interleaved},
        slots(op.slots.as<int>()),
        cache(op.index_cache),
        heads(static_cast<int>(op.q.shape[1])) {}

  attention::Heads q;
  NormCall norm;
  attention::RowRotation rotation;
  const int* slots;
  attention::TokenRows cache;
  int heads;
};

struct ScoreCall {
  explicit ScoreCall(const TokenScores& op)
      : q(op.q),
        weights(as_matrix(op.weights)),
        cache(op.index_cache),
        lookup(attention::lookup_of(op.places, op.index_cache)),
        positions(op.places.positions.as<int>()),
        scores(as_matrix(op.scores)),
        lengths(op.lengths.as<int>()),
        heads(static_cast<int>(op.q.shape[1])) {}

  [[nodiscard]] SAMEBITS_HD int length_of(int row) const {
    const int position = positions[row];
    return position >= 0 && position < scores.columns ? position + 1 : 0;
  }

  attention::Heads q;
  Matrix weights;
  attention::TokenRows cache;
  sparse::PageLookup lookup;
  const int* positions;
  Matrix scores;
  int* lengths;
  int heads;
};

void norm_twin(const KeyNorm& op);
void write_twin(const TokenKeyWrite& op);
void scores_twin(const TokenScores& op);

std::span<const Variant<KeyNorm>> norm_variants();
std::span<const Variant<TokenKeyWrite>> write_variants();
std::span<const Variant<TokenScores>> scores_variants();

}  // namespace samebits::token_indexer
