// Dense latent attention on ranks that each hold whole segments of the cache. See docs/several-gpus.md.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "ops/attention/latent/op.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

// The sums of the segments that fall to `rank`, as latent::Deal has it. Those past a row's end have no keys.
struct LatentPartials {
  static constexpr std::string_view kName = "latent_partials";

  TensorView q;      // As LatentAttention takes it.
  TensorView cache;  // The rank's own pages. Those of others are holes.
  RowPlaces places;
  TensorView sums;  // [rows, heads, latent::dealt_segments(), latent::kPartialSize] f32, packed, written
  std::int64_t max_kv_length = 0;
  float scale = 0;
  int ranks = 1;
  int rank = 0;
};

// From the sums of all ranks to what LatentAttention gives.
struct LatentMerge {
  static constexpr std::string_view kName = "latent_merge";

  TensorView sums;  // [ranks, rows, heads * latent::dealt_segments() * latent::kPartialSize] f32
  RowPlaces places;
  TensorView out;  // [rows, heads, 512] f32, bf16 or f16, written
  std::int64_t max_kv_length = 0;
};

namespace latent {

// The most that one rank has of a row.
inline std::int64_t dealt_segments(std::int64_t max_kv_length, std::int64_t ranks) {
  return ceil_div(
      std::int64_t{attention::stretched_count(static_cast<int>(max_kv_length), attention::kLatentStretch)},
      ranks);
}

Call call_of(const LatentPartials& op);

// An item is four columns of a head.
struct MergeRule {
  static constexpr int kColumns = 4;
  static constexpr int kHeadItems = kLatentSize / kColumns;

  explicit MergeRule(const LatentMerge& op);

  SAMEBITS_HD void operator()(int row, int item) const {
    const int position = positions[row];
    const bool is_too_long = position >= max_kv_length;
    const int count = position < 0 || is_too_long ? 0 : Deal::segment_of(position) + 1;
    const int first_rank = deal.first_rank(lookup, lookup.pages_of(row));
    const int head = item / kHeadItems;
    const int column = item % kHeadItems * kColumns;
    attention::RowTotals totals{false, attention::kEmptyLevel, 0};
    float values[kColumns] = {};
    for (int segment = 0; segment < count; ++segment) {
      const float* part =
          reinterpret_cast<const float*>(sums.row(deal.ranks.remainder(first_rank + segment), row)) +
          std::int64_t{head * segments + deal.ranks.divide(segment)} * kPartialSize;
      const float part_level = part[kLatentSize];
      const float level = fmaxf(totals.level, part_level);
      const float factor = attention::level_factor(totals.level, level);
      const float part_factor = attention::level_factor(part_level, level);
      totals = {totals.has_keys || part_level != -INFINITY, level,
                attention::merge(totals.weight, factor, part[kLatentSize + 1], part_factor)};
      for (int i = 0; i < kColumns; ++i)
        values[i] = attention::merge(values[i], factor, part[column + i], part_factor);
    }
    const float factor = is_too_long ? float_from_bits(kNanF32) : totals.factor();
    for (int i = 0; i < kColumns; ++i)
      store_float(out.row(row, head), out_dtype, column + i, attention::normalise(values[i], factor));
  }

  HeadRows sums;
  HeadRows out;
  DType out_dtype;
  sparse::PageLookup lookup;
  const int* positions;
  Deal deal;
  int max_kv_length;
  int segments;
  std::int64_t rows;
  int items;
};

std::span<const Variant<LatentPartials>> partials_variants();
std::span<const Variant<LatentMerge>> merge_variants();
std::string_view choose_partials(const LatentPartials& op);

}  // namespace latent
}  // namespace samebits
