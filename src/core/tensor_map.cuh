#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/matrix.hpp"

namespace samebits {

inline constexpr int kPlainUnit = 8;
inline constexpr int kMaxPlainBoxBytes = 256 * kPlainUnit;

// Three axes of bytes for the copy engine, innermost first. It reads zeros outside them, and writes nothing
// there.
struct BoxLayout {
  const void* data;  // 16-byte aligned.
  std::array<std::uint64_t, 3> sizes;
  std::array<std::uint64_t, 2> strides;  // Of the two outer axes; multiples of 16.
  std::array<std::uint32_t, 3> box;      // box[0] is 32, 64 or 128, and is also the span of the swizzle.
  // Otherwise box[0] is a multiple of 16 up to kMaxPlainBoxBytes, and a corner counts that axis in
  // kPlainUnits.
  bool swizzled = true;
};

CUtensorMap make_tensor_map(const BoxLayout& layout);

// A matrix whose rows start on 16-byte boundaries, in boxes of `box_rows` by `box_bytes`.
inline BoxLayout boxes_of(const Matrix& matrix, std::uint32_t box_rows, std::uint32_t box_bytes) {
  const auto stride =
      static_cast<std::uint64_t>(round_up(matrix.row_bytes, 16));  // A single row may have any.
  return {matrix.data,
          {matrix.columns * size_of(matrix.dtype), static_cast<std::uint64_t>(matrix.rows), 1},
          {stride, stride},
          {box_bytes, box_rows, 1}};
}

}  // namespace samebits
