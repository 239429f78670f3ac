#pragma once

#include <cstddef>
#include <cstdint>

#include "numerics/formats.hpp"

namespace samebits::ptx {

// For a whole warp. Stores a row of the tensor cores' sums, as f32 or as Half: value(piece, i) is the lane's
// column i of the eight from first + 8 piece. Columns from `end`, a multiple of 8, are dropped. In 16 bits,
// neighbouring lanes swap pairs, so that a store fills whole sectors.
template <class Half, int Columns, class Value>
__device__ __forceinline__ void store_pairs(std::byte* row, bool as_f32, int first, int end,
                                            const Value& value) {
  const auto lane = static_cast<int>(threadIdx.x % 4);
  if (as_f32) {
    auto* pairs = reinterpret_cast<float2*>(row) + (first / 2 + lane);
#pragma unroll
    for (int piece = 0; piece < Columns / 8; ++piece) {
      if (8 * piece < end - first)
        pairs[4 * piece] = {narrow<float>(value(piece, 0)), narrow<float>(value(piece, 1))};
    }
    return;
  }
  const bool is_odd = lane % 2 != 0;
  const int column = first + lane % 2 * 8 + lane / 2 * 4;
  auto* fours = reinterpret_cast<uint2*>(row) + column / 4;
#pragma unroll
  for (int piece = 0; piece < Columns / 8; piece += 2) {
    const std::uint32_t left = narrow_pair<Half>(value(piece, 0), value(piece, 1));
    const std::uint32_t right = narrow_pair<Half>(value(piece + 1, 0), value(piece + 1, 1));
    const std::uint32_t other = __shfl_xor_sync(0xFFFFFFFF, is_odd ? left : right, 1);
    if (8 * piece < end - column) fours[2 * piece] = {is_odd ? other : left, is_odd ? right : other};
  }
}

}  // namespace samebits::ptx
