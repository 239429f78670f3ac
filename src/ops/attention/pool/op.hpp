// One entry for each block of tokens: GLM-5.3-Flash's index keys, and DeepSeek-V4's compressed keys. See
// docs/orders/windows.md.
#pragma once

#include <cmath>

#include "numerics/elementary.hpp"
#include "ops/attention/recent/op.hpp"

namespace samebits {

// The row that ends block b, at position ratio * (b + 1) - 1, makes its entry: for each channel, the tokens'
// values weighted by the softmax of gate + bias. Other rows get zeros.
//
// If the bias is twice as wide as an entry, blocks overlap: an entry takes the first half of the channels
// from the block before, if there is one, and the second half from its own.
struct PoolBlocks {
  static constexpr std::string_view kName = "pool_blocks";

  RecentRows recent;  // A row has its values and then its gates, each as wide as the bias.
  TensorView bias;    // [ratio, width or 2 width] f32
  TensorView slots;   // [rows] i32: the tokens', in pages of page_size
  std::int64_t page_size = 0;

  TensorView entries;  // [rows, width] f32, bf16 or f16, written
  // [rows] i32, written. A row that makes no entry has -1 in the first two.
  TensorView entry_slots;  // See attention::EntryPages.
  TensorView starts;       // The position of its block's first token.
  TensorView last_blocks;  // The last block that has ended, or -1.
};

namespace attention {

// An entry lies in the page of its block's last token, the only one that no other continuation shares.
struct EntryPages {
  EntryPages() = default;
  EntryPages(std::int64_t tokens_in_page, std::int64_t tokens_in_block)
      : page_size(Divisor::of(static_cast<int>(tokens_in_page))),
        ratio(Divisor::of(static_cast<int>(tokens_in_block))),
        entries(static_cast<int>(ceil_div(tokens_in_page, tokens_in_block))) {}

  // From the slot of that token, which is not negative.
  [[nodiscard]] SAMEBITS_HD int page_of(int slot) const { return page_size.divide(slot); }
  [[nodiscard]] SAMEBITS_HD int offset_of(int slot) const { return ratio.divide(page_size.remainder(slot)); }

  Divisor page_size;
  Divisor ratio;
  int entries = 0;  // In a page.
};

struct PoolRule {
  explicit PoolRule(const PoolBlocks& op)
      : recent(op.recent),
        bias(as_matrix(op.bias)),
        entries(as_matrix(op.entries)),
        pages(op.page_size, op.bias.shape[0]),
        slots(op.slots.as<int>()),
        entry_slots(op.entry_slots.as<int>()),
        starts(op.starts.as<int>()),
        last_blocks(op.last_blocks.as<int>()),
        rows(entries.rows),
        items(static_cast<int>(entries.columns)) {}

  SAMEBITS_HD void operator()(int row, int channel) const {
    const Recent::Place place = recent.place_of(row);
    const int ratio = pages.ratio.value;
    const bool ends = place.position >= 0 && pages.ratio.remainder(place.position) == ratio - 1;
    store_float(entries.row(row), entries.dtype, channel, ends ? pooled(place, channel) : 0.0F);
    if (channel > 0) return;
    const int slot = slots[row];
    entry_slots[row] = ends && slot >= 0 ? pages.page_of(slot) * pages.entries + pages.offset_of(slot) : -1;
    starts[row] = ends ? place.position - (ratio - 1) : -1;
    last_blocks[row] = place.position < 0 ? -1 : pages.ratio.divide(place.position) - (ends ? 0 : 1);
  }

  [[nodiscard]] SAMEBITS_HD float pooled(const Recent::Place& place, int channel) const {
    const int ratio = pages.ratio.value;
    const int own_half = static_cast<int>(bias.columns) - items;
    const int tokens = own_half > 0 && place.position >= ratio ? 2 * ratio : ratio;
    const auto for_each_token = [&](const auto& visit) {
      for (int back = tokens - 1; back >= 0; --back) {
        const std::byte* token = recent.at(place, place.position - back);
        const int column = channel + (back < ratio ? own_half : 0);
        const float gate = load_float(token, recent.rows.dtype, bias.columns + column);
        visit(gate + bias.row<const float>(ratio - 1 - pages.ratio.remainder(back))[column],
              load_float(token, recent.rows.dtype, column));
      }
    };
    float top = -INFINITY;
    for_each_token([&](float logit, float /*value*/) { top = logit > top ? logit : top; });
    float sum = 0;
    float weights = 0;
    for_each_token([&](float logit, float value) {
      const float weight = elementary::exp(logit - top);
      sum = fmaf(weight, value, sum);
      weights += weight;
    });
    return sum / weights;
  }

  Recent recent;
  Matrix bias;
  Matrix entries;
  EntryPages pages;
  const int* slots;
  int* entry_slots;
  int* starts;
  int* last_blocks;
  std::int64_t rows;
  int items;
};

std::span<const Variant<PoolBlocks>> pool_variants();

}  // namespace attention
}  // namespace samebits
