// Addressing and checks shared by the ops that work on one row at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class Argument;
class Checker;

// Contiguous rows under two strides, such as [tokens, heads, head_size] cut from a wider buffer.
struct HeadRows {
  std::byte* data = nullptr;
  std::int64_t token_bytes = 0;
  std::int64_t head_bytes = 0;
  DType dtype = DType::f32;

  [[nodiscard]] SAMEBITS_HD std::byte* row(std::int64_t token, std::int64_t head) const {
    return data + token * token_bytes + head * head_bytes;
  }
  [[nodiscard]] bool rows_aligned(std::size_t bytes) const {
    return (reinterpret_cast<std::uintptr_t>(data) | token_bytes | head_bytes) % bytes == 0;
  }
};

// Checks for a float view that as_head_rows() will take, with at most kMaxExtent rows and columns.
Argument check_head_rows(Checker& check, std::string_view name, const TensorView& view);

// A view of any rank but 3 is flattened to tokens with one head.
HeadRows as_head_rows(const TensorView& view);

// Whether the two are the same elements in the same places, so that an op can work in place.
bool same_view(const TensorView& left, const TensorView& right);

// A grain for parallel_for(): enough rows to pay for waking a thread.
inline std::int64_t rows_per_piece(std::int64_t columns) { return ceil_div(std::int64_t{1} << 14, columns); }

}  // namespace samebits
