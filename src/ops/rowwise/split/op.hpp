#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/divisor.hpp"
#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "ops/rowwise/by_item.hpp"

namespace samebits {

// Copies runs of a matrix's columns to matrices of their own, or back. The rest of the target stays as it is.
struct SplitColumns {
  static constexpr std::string_view kName = "split_columns";
  static constexpr int kMaxParts = 64;

  TensorView matrix;                // [rows, columns] of any dtype
  TensorView parts;                 // [count, rows, at least the longest run]
  std::vector<std::int64_t> edges;  // Where each run starts, and where the last one ends.
  bool joins = false;               // Whether it is the matrix that is written.
};

struct SplitRule {
  explicit SplitRule(const SplitColumns& op);

  SAMEBITS_HD void operator()(int row, int item) const {
    constexpr int kBytes = sizeof(ByteChunk);
    const int part = chunks.divide(item);
    const int offset = chunks.remainder(item) * kBytes;
    const int left = edges[part + 1] - edges[part] - offset;
    if (left <= 0) return;
    std::byte* in_matrix = matrix.row(row) + edges[part] + offset;
    std::byte* in_part = parts.row(part, row) + offset;
    std::byte* target = joins ? in_matrix : in_part;
    const std::byte* source = joins ? in_part : in_matrix;
    if (is_aligned && left >= kBytes) {
      *reinterpret_cast<ByteChunk*>(target) = *reinterpret_cast<const ByteChunk*>(source);
    } else {
      for (int i = 0; i < left && i < kBytes; ++i) target[i] = source[i];
    }
  }

  Matrix matrix;
  HeadRows parts;
  Divisor chunks;  // In a row of a part.
  std::int64_t rows;
  int items;
  int edges[SplitColumns::kMaxParts + 1] = {};  // In bytes.
  bool joins;
  bool is_aligned;
};

std::span<const Variant<SplitColumns>> split_variants();

}  // namespace samebits
