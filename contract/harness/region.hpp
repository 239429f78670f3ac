// Setting and comparing memory where it lives, so that only a verdict crosses from the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/portable.hpp"
#include "harness/tensors.hpp"

namespace samebits::contract {

// Evenly spaced rows of bytes, and what they should hold.
struct Region {
  std::byte* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t pitch = 0;
  const std::byte* wanted = nullptr;  // Null: poison.
  std::int64_t wanted_pitch = 0;
};

inline Region poison_region(std::byte* data, std::int64_t bytes) { return {data, 1, bytes, bytes}; }

// All zeros when there is none.
struct Difference {
  unsigned long long bytes = 0;
  unsigned long long from_end = 0;  // How far the first lies before the region's end, not counting gaps.
};

namespace detail {

struct alignas(16) WideWord {
  std::uint64_t low = ~std::uint64_t{0};
  std::uint64_t high = ~std::uint64_t{0};

  SAMEBITS_HD bool operator==(const WideWord& other) const { return low == other.low && high == other.high; }
};

template <class Word>
SAMEBITS_HD Difference visit_words(const Region& region, bool write, std::int64_t first, std::int64_t step,
                                   Word poison) {
  constexpr std::int64_t kBytes = sizeof(Word);
  const bool gapless =
      region.rows == 1 ||
      (region.pitch == region.width && (region.wanted == nullptr || region.wanted_pitch == region.width));
  const std::int64_t total = region.rows * region.width;
  Difference found;
  for (std::int64_t offset = first * kBytes; offset < total; offset += step * kBytes) {
    const std::int64_t row = gapless ? 0 : offset / region.width;
    const std::int64_t column = offset - row * region.width;
    std::byte* place = region.data + row * region.pitch + column;
    const std::byte* source =
        region.wanted == nullptr ? nullptr : region.wanted + row * region.wanted_pitch + column;
    const Word wanted = source == nullptr ? poison : *reinterpret_cast<const Word*>(source);
    if (write) {
      *reinterpret_cast<Word*>(place) = wanted;
      continue;
    }
    const Word got = *reinterpret_cast<const Word*>(place);
    if (got == wanted) continue;
    for (std::int64_t i = 0; i < kBytes; ++i) {
      if (place[i] == (source == nullptr ? std::byte{kPoison} : source[i])) continue;
      if (found.bytes++ == 0) found.from_end = total - offset - i;
    }
  }
  return found;
}

}  // namespace detail

// Writes or compares the share of worker `first` of `step`.
SAMEBITS_HD Difference visit(const Region& region, bool write, std::int64_t first, std::int64_t step) {
  const std::uint64_t layout = reinterpret_cast<std::uintptr_t>(region.data) |
                               reinterpret_cast<std::uintptr_t>(region.wanted) | region.width | region.pitch |
                               region.wanted_pitch;
  if (layout % sizeof(detail::WideWord) == 0)
    return detail::visit_words(region, write, first, step, detail::WideWord{});
  return detail::visit_words(region, write, first, step, std::uint8_t{kPoison});
}

// Queues visits to regions on the current GPU. Null `differences` means writing; otherwise they start as
// zeros.
void visit_on_gpu(std::span<const Region> regions, Difference* differences, Stream stream);

}  // namespace samebits::contract
