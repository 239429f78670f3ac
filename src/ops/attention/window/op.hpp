// Attention with a sliding window, sinks, compressed entries, or keys that are longer than their values. See
// docs/orders/windows.md.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>

#include "ops/attention/pool/op.hpp"
#include "ops/attention/recent/op.hpp"
#include "ops/attention/row_attention.hpp"
#include "ops/attention/token_lists/op.hpp"

namespace samebits {

// One entry for each whole block of `ratio` tokens, as HeadWrite and PoolBlocks place them. One without a
// slot is a hole.
struct PagedKeys {
  TensorView keys;    // [pages, ceil(page_size / ratio), kv_heads, a head], in 16 bits or FP8
  TensorView values;  // Likewise. For heads of 512 it is `keys`.
  RowPlaces places;
  std::int64_t page_size = 0;  // In tokens.
  std::int64_t ratio = 1;
  std::optional<TensorView> chosen;  // [rows, K] i32. A row that sees n entries takes its first min(K, n).
};

// out = gain * softmax(scale * q k^T) v, in one softmax over the paged entries, the recent tokens and the
// sink. Keys and values have 64 or 128 values each, or 192 and 128; or 512, and then a key is its own value.
//
// A row without keys gets zeros, and one whose position is max_kv_length or more gets NaN. Where it is one of
// PagedAttention's, it has that op's bits.
struct WindowAttention {
  static constexpr std::string_view kName = "window_attention";

  TensorView q;    // [rows, heads, key size] bf16 or f16
  TensorView out;  // [rows, heads, value size] f32 or the dtype of q, written. It may be q.
  std::optional<PagedKeys> paged;
  std::optional<RecentRows> recent;  // A row has its key heads, and then any value heads.
  // If not zero, how many tokens a row sees, with its own: of the recent ones, or without those of the paged.
  std::int64_t window = 0;
  std::int64_t max_kv_length = 0;  // From 1 to 2^24.
  float scale = 0;
  float gain = 1;
  std::optional<TensorView> sinks;  // [heads] f32: the logit of one more key, whose value is zero
};

namespace window {

inline constexpr int kSharedSize = 512;

inline std::int64_t token_size(const WindowAttention& op) {
  return op.q.shape[2] == kSharedSize ? kSharedSize : op.q.shape[2] + op.out.shape[2];
}
inline std::int64_t kv_heads_of(const WindowAttention& op) {
  if (op.paged) return op.paged->keys.shape[2];
  return op.recent ? op.recent->rows.shape[1] / token_size(op) : 0;
}

// Places `first` to `end` of entries or of tokens, in the tiles and segments that they have when counted from
// 0.
struct Run {
  SAMEBITS_HD static Run of(int first, int end, int stretch) {
    if (first >= end) return {};
    const int skipped = attention::stretched_count(first + 1, stretch) - 1;
    return {first, end, skipped, attention::stretched_count(end, stretch) - skipped};
  }

  [[nodiscard]] SAMEBITS_HD int origin() const { return first & -attention::kTileKeys; }
  [[nodiscard]] SAMEBITS_HD int length() const { return round_up(end, attention::kTileKeys) - origin(); }
  // From the origin.
  [[nodiscard]] SAMEBITS_HD int start(int segment, int stretch) const {
    if (segment >= segments) return length();
    return segment == 0 ? 0 : attention::stretched_start(skipped_segments + segment, stretch) - origin();
  }

  int first = 0;
  int end = 0;
  int skipped_segments = 0;
  int segments = 0;
};

struct Call {
  // The tiles of the paged run, and then those of the recent one.
  struct List {
    [[nodiscard]] SAMEBITS_HD int segments() const { return paged.segments + recent.segments; }
    [[nodiscard]] SAMEBITS_HD int start(int segment) const {
      return segment < paged.segments ? paged.start(segment, stretch)
                                      : paged.length() + recent.start(segment - paged.segments, stretch);
    }

    Run paged;
    Run recent;
    int stretch = 1;
    bool is_too_long = false;
    sparse::PageLookup::Pages pages;
    attention::Recent::Place place;
    int row = 0;
  };

  explicit Call(const WindowAttention& op);

  [[nodiscard]] int most_segments() const;
  [[nodiscard]] int most_places() const;

  [[nodiscard]] SAMEBITS_HD List list_of(int row) const {
    List list{.stretch = stretch, .row = row};
    const int position = positions != nullptr ? positions[row] : -1;
    if (recent.positions != nullptr) list.place = recent.place_of(row);
    list.is_too_long = position >= max_kv_length || list.place.position >= max_kv_length;
    if (list.is_too_long) return list;
    const auto last_tokens = [&](int end, int most) {
      return Run::of(most > 0 && end > most ? end - most : 0, end, stretch);
    };
    if (position >= 0) {
      const int seen = entries.ratio.divide(position + 1);
      list.paged =
          last_tokens(chosen.columns > 0 && chosen.columns < seen ? static_cast<int>(chosen.columns) : seen,
                      paged_window);
      list.pages = lookup.pages_of(row);
    }
    list.recent = last_tokens(list.place.position + 1, recent_window);
    return list;
  }

  // As they are stored.
  [[nodiscard]] SAMEBITS_HD attention::KeyAndValue find(const List& list, int kv_head, int place) const {
    if (place >= list.paged.length()) {
      const int position = list.recent.origin() + place - list.paged.length();
      if (position < list.recent.first || position >= list.recent.end) return {};
      const std::byte* token = recent.at(list.place, position);
      return {token + kv_head * queries.key_size * 2,
              token + value_offset + kv_head * queries.value_size * 2};
    }
    int entry = list.paged.origin() + place;
    if (entry < list.paged.first || entry >= list.paged.end) return {};
    if (chosen.columns > 0) entry = chosen.row<const int>(list.row)[entry];
    if (entry < 0 || entry >= entries.ratio.divide(max_kv_length)) return {};
    const int slot = lookup.slot_of(list.pages, (entry + 1) * entries.ratio.value - 1);
    if (slot < 0) return {};
    return {keys.at(entries.page_of(slot), entries.offset_of(slot), kv_head),
            values.at(entries.page_of(slot), entries.offset_of(slot), kv_head)};
  }

  [[nodiscard]] SAMEBITS_HD bool is_fp8_at(const List& list, int place) const {
    return is_fp8 && place < list.paged.length();
  }

  // The sink is a last segment, of one key.
  [[nodiscard]] SAMEBITS_HD float output_factor(const List& list, int head,
                                                const attention::RowTotals& totals) const {
    using namespace attention;
    if (list.is_too_long) return float_from_bits(kNanF32);
    if (sinks == nullptr || !totals.has_keys) return totals.factor() * gain;
    const float to_logit = logit_scale(1.0F);
    const float level = next_level(kEmptyLevel, sinks[head], to_logit);
    const float weight = queries.dtype == DType::bf16
                             ? widen(narrow<Bf16>(Weigher<Bf16>(level, to_logit)(sinks[head])))
                             : widen(narrow<F16>(Weigher<F16>(level, to_logit)(sinks[head])));
    const float merged = fmaxf(totals.level, level);
    const float of_keys = level_factor(totals.level, merged);
    return normaliser(merged, merge(totals.weight, of_keys, weight, level_factor(level, merged))) * of_keys *
           gain;
  }

  attention::RowQueries queries;
  attention::Pages keys;
  attention::Pages values;
  attention::EntryPages entries;
  sparse::PageLookup lookup;
  const int* positions = nullptr;  // Null without paged keys.
  Matrix chosen;
  bool is_fp8 = false;
  attention::Recent recent;
  int value_offset;  // In a recent row, in bytes.
  int paged_window;
  int recent_window;
  int max_kv_length;
  int stretch;
  float gain;
  const float* sinks;
};

void attend_by_warpgroups(const WindowAttention& op, const Launch& launch);
void attend_by_columns(const WindowAttention& op, const Launch& launch);
std::size_t columns_workspace_bytes(const WindowAttention& op);

std::span<const Variant<WindowAttention>> kernels();
std::string_view choose(const WindowAttention& op);

}  // namespace window
}  // namespace samebits
