// Checked calls of latent attention and of its cache write, as the twins and the kernels see them.
#pragma once

#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/attention/latent/order.hpp"
#include "ops/attention/row_places.hpp"

namespace samebits::latent {

inline RowFormat format_of(const TensorView& cache) {
  if (cache.dtype != DType::u8) return RowFormat::plain;
  return cache.shape[2] == kFp8LatentBytes ? RowFormat::fp8 : RowFormat::nvfp4;
}

struct WriteCall {
  explicit WriteCall(const LatentCacheWrite& op)
      : latent(as_matrix(op.latent)),
        weight(as_matrix(op.weight)),
        q(op.q),
        q_out(op.q_out),
        rotation{as_matrix(op.table), op.positions.as<int>(), op.latent.dtype, op.interleaved},
        slots(op.slots.as<int>()),
        cache(op.cache),
        format(format_of(op.cache)),
        heads(static_cast<int>(op.q.shape[1])),
        epsilon(op.epsilon) {}

  Matrix latent;
  Matrix weight;
  attention::Heads q;
  attention::Heads q_out;
  attention::RowRotation rotation;
  const int* slots;
  attention::TokenRows cache;
  RowFormat format;
  int heads;
  float epsilon;
};

// The places of one row's list.
struct List {
  static constexpr int kTooLong = -1;

  int length;
  const int* tokens;  // Null: each place is its own token.
  sparse::PageLookup::Pages pages;
};

struct Call {
  explicit Call(const LatentAttention& op)
      : q(op.q),
        out(op.out),
        cache(op.cache),
        format(format_of(op.cache)),
        lookup(attention::lookup_of(op.places, op.cache)),
        positions(op.places.positions.as<int>()),
        tokens(op.tokens ? as_matrix(*op.tokens) : Matrix{}),
        rows(static_cast<int>(op.q.shape[0])),
        heads(static_cast<int>(op.q.shape[1])),
        max_kv_length(static_cast<int>(op.max_kv_length)),
        scale(op.scale),
        out_dtype(op.out.dtype) {}

  [[nodiscard]] SAMEBITS_HD int longest() const {
    return tokens.columns > 0 && tokens.columns < max_kv_length ? static_cast<int>(tokens.columns)
                                                                : max_kv_length;
  }

  [[nodiscard]] SAMEBITS_HD int length_of(int row) const {
    const int position = positions[row];
    if (position >= max_kv_length) return List::kTooLong;
    return position < 0 ? 0 : (position < longest() ? position + 1 : longest());
  }

  [[nodiscard]] SAMEBITS_HD List list_of(int row) const {
    return {length_of(row), tokens.columns > 0 ? tokens.row<const int>(row) : nullptr, lookup.pages_of(row)};
  }

  // Or -1 for a hole.
  [[nodiscard]] SAMEBITS_HD int slot_at(const List& list, int place) const {
    if (place >= list.length) return -1;
    return lookup.slot_of(list.pages, list.tokens != nullptr ? list.tokens[place] : place);
  }

  attention::Heads q;
  attention::Heads out;
  attention::TokenRows cache;
  RowFormat format;
  sparse::PageLookup lookup;
  const int* positions;
  Matrix tokens;
  int rows;
  int heads;
  int max_kv_length;
  float scale;
  DType out_dtype;
};

// What turns a query's sums into its output. Without keys the sums are zero.
SAMEBITS_HD float output_factor(int length, bool has_keys, float level, float weight) {
  if (length == List::kTooLong) return float_from_bits(kNanF32);
  return has_keys ? attention::normaliser(level, weight) : 0.0F;
}

void write_twin(const LatentCacheWrite& op);
void attention_twin(const LatentAttention& op);

std::span<const Variant<LatentCacheWrite>> write_variants();
std::span<const Variant<LatentAttention>> attention_variants();
std::string_view choose_attention(const LatentAttention& op);

}  // namespace samebits::latent
