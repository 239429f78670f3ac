// Checked calls of latent attention and of its cache write, as the twins and the kernels see them.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/attention/latent/order.hpp"
#include "ops/attention/row_attention.hpp"
#include "ops/attention/row_places.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {

// LatentCacheWrite for a model without rotary values.
struct BareLatentWrite {
  static constexpr std::string_view kName = "bare_latent_write";

  TensorView latent;  // [rows, 512] bf16 or f16
  TensorView weight;
  TensorView slots;
  TensorView cache;  // written
  float epsilon = 1e-6F;
};

}  // namespace samebits

namespace samebits::latent {

inline RowFormat format_of(const TensorView& cache) {
  if (cache.dtype != DType::u8) return RowFormat::plain;
  return cache.shape[2] > kNvfp4LatentBytes ? RowFormat::fp8 : RowFormat::nvfp4;
}

struct WriteCall {
  explicit WriteCall(const BareLatentWrite& op)
      : latent(as_matrix(op.latent)),
        weight(as_matrix(op.weight)),
        slots(op.slots.as<int>()),
        cache(op.cache),
        format(format_of(op.cache)),
        epsilon(op.epsilon) {}
  explicit WriteCall(const LatentCacheWrite& op)
      : WriteCall(BareLatentWrite{op.latent, op.weight, op.slots, op.cache, op.epsilon}) {
    q = as_head_rows(op.q);
    q_out = as_head_rows(op.q_out);
    rotation = {as_matrix(op.table), op.positions.as<int>(), op.latent.dtype, op.interleaved};
    heads = static_cast<int>(op.q.shape[1]);
  }

  [[nodiscard]] SAMEBITS_HD bool has_rotary() const { return latent.columns > kLatentSize; }

  Matrix latent;
  Matrix weight;
  const int* slots;
  attention::TokenRows cache;
  RowFormat format;
  float epsilon;
  HeadRows q;
  HeadRows q_out;
  attention::RowRotation rotation{};
  int heads = 0;
};

// A segment's sums, its level and its weight.
inline constexpr int kPartialSize = kLatentSize + 2;

// Ranks take turns at the pages of a cache. A request's segments go round them, from the one with its first
// page.
struct Deal {
  Divisor ranks;
  int rank = 0;

  static SAMEBITS_HD int segment_of(int position) {
    return attention::stretched_count(position + 1, attention::kLatentStretch) - 1;
  }
  [[nodiscard]] SAMEBITS_HD int first_rank(const sparse::PageLookup& lookup,
                                           sparse::PageLookup::Pages pages) const {
    const int page = pages.count > 0 ? lookup.kv_indices[pages.first] : 0;
    return page > 0 ? ranks.remainder(page) : 0;
  }
  // Where this rank keeps a page, or -1.
  [[nodiscard]] SAMEBITS_HD int own_page(int page) const {
    const int own = ranks.divide(page);
    return page >= 0 && page - own * ranks.value == rank ? own : -1;
  }
};

struct Call {
  // The places of one row's list.
  struct List {
    [[nodiscard]] SAMEBITS_HD int segments() const {
      return attention::stretched_count(length, attention::kLatentStretch);
    }
    [[nodiscard]] SAMEBITS_HD int start(int segment) const {
      const int place = attention::stretched_start(segment, attention::kLatentStretch);
      return place < length ? place : length;
    }
    // Or -1 past the end.
    [[nodiscard]] SAMEBITS_HD int token_at(int place) const {
      if (place >= length) return -1;
      return tokens != nullptr ? tokens[place] : place;
    }

    int length;
    bool is_too_long;
    const int* tokens;  // Null: each place is its own token.
    sparse::PageLookup::Pages pages;
  };

  explicit Call(const LatentAttention& op)
      : queries(op.q, op.out, 1, op.scale),
        cache(op.cache),
        format(format_of(op.cache)),
        lookup(attention::lookup_of(op.places, op.cache)),
        positions(op.places.positions.as<int>()),
        tokens(op.tokens ? as_matrix(*op.tokens) : Matrix{}),
        max_kv_length(static_cast<int>(op.max_kv_length)),
        longest(static_cast<int>(op.tokens ? std::min(tokens.columns, op.max_kv_length) : op.max_kv_length)) {
  }

  [[nodiscard]] int most_segments() const {
    return attention::stretched_count(longest, attention::kLatentStretch);
  }
  [[nodiscard]] int most_places() const { return round_up(longest, attention::kTileKeys); }
  [[nodiscard]] SAMEBITS_HD bool has_rotary() const { return queries.key_size > kLatentSize; }

  [[nodiscard]] SAMEBITS_HD List list_of(int row) const {
    const int position = positions[row];
    const bool is_too_long = position >= max_kv_length;
    return {position < 0 || is_too_long ? 0 : (position < longest ? position + 1 : longest), is_too_long,
            tokens.columns > 0 ? tokens.row<const int>(row) : nullptr, lookup.pages_of(row)};
  }

  // Or -1 for a hole.
  [[nodiscard]] SAMEBITS_HD int slot_at(const List& list, int place) const {
    const int slot = lookup.slot_of(list.pages, list.token_at(place));
    if (slot < 0 || deal.ranks.value == 1) return slot;
    const int page = deal.own_page(lookup.page_size.divide(slot));
    return page < 0 ? -1 : page * lookup.page_size.value + lookup.page_size.remainder(slot);
  }

  [[nodiscard]] SAMEBITS_HD int own_segment(const List& list, int index) const {
    const int ranks = deal.ranks.value;
    return index * ranks + deal.ranks.remainder(deal.rank + ranks - deal.first_rank(lookup, list.pages));
  }

  [[nodiscard]] SAMEBITS_HD static float output_factor(const List& list, int /*head*/,
                                                       const attention::RowTotals& totals) {
    return list.is_too_long ? float_from_bits(kNanF32) : totals.factor();
  }

  attention::RowQueries queries;
  attention::TokenRows cache;
  RowFormat format;
  sparse::PageLookup lookup;
  const int* positions;
  Matrix tokens;
  int max_kv_length;
  int longest;
  // For LatentPartials.
  Deal deal;
  attention::RowPartials partials;
};

// The same call on some of its rows.
LatentAttention rows_of(LatentAttention op, std::int64_t first, std::int64_t count);
void check_queries_and_cache(OverlapChecker& check, const TensorView& q, const TensorView& cache);

void write_twin(const WriteCall& call);
void attention_twin(const Call& call);

void attend_by_warpgroups(const Call& call, const Launch& launch);
void attend_by_columns(const LatentAttention& op, const Launch& launch);
std::size_t columns_workspace_bytes(const LatentAttention& op);

std::span<const Variant<LatentCacheWrite>> write_variants();
std::span<const Variant<BareLatentWrite>> bare_write_variants();
std::span<const Variant<LatentAttention>> attention_variants();
std::string_view choose_attention(const LatentAttention& op);

}  // namespace samebits::latent
